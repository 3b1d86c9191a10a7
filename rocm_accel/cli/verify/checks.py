"""Running the rows of ``verify``, in its child process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rocm_accel import registry
from rocm_accel.child_process import Child, ChildFailed, summary
from rocm_accel.cli import session
from rocm_accel.cli.verify.grid import CASES, Check, Function
from rocm_accel.libraries.aiter import builds
from rocm_accel.routing import router, traits, trials, verify_failures, vetting
from rocm_accel.routing.tolerance import (
    WrongResult,
    expect_close,
    expect_close_throughout,
    for_attention,
    for_rope,
)
from rocm_accel.settings import HOST

#: No multiple of any block size.
_SMALL, _TRAINING, _TRAINING_ON_A_CPU = 37, 4096, 130


class Row(NamedTuple):
    op: str
    backend: str
    case: str
    dtype: str
    size: Literal["small", "training"] = "small"


class Outcome(NamedTuple):
    #: "refused" is outside what the back end takes. "skipped" could not be tried.
    status: Literal["passed", "failed", "refused", "skipped"]
    detail: str | None = None
    error: float | None = None


class Survey(NamedTuple):
    #: What a failure of the row bars.
    bars: list[str]
    #: None where the row has to be run.
    outcome: Outcome | None
    only_when_named: str | None = None


def survey(rows: Sequence[Row]) -> list[Survey]:
    """What is known of each row before any kernel runs."""
    kinds = {key: _kinds(*key) for key in dict.fromkeys((row.op, row.case, row.dtype) for row in rows)}
    return [_survey(row, kinds[row.op, row.case, row.dtype]) for row in rows]


def _kinds(op: str, case: str, dtype: str) -> tuple[Any, ...]:
    check = _check(Row(op, HOST, case, dtype))
    with session.under(session.only(op, HOST)):
        check.ours(*check.inputs)
        route = router.last_route()
    assert route is not None
    return route.request.kinds


def _survey(row: Row, kinds: Sequence[Any]) -> Survey:
    backend = registry.load(row.op, row.backend)
    bars = [verify_failures.name_of(row.op, row.backend, traits.of(row.op, kind)) for kind in kinds]
    if refusals := [reason for kind in kinds for reason in backend.refusals(kind)]:
        return Survey(bars, Outcome("refused", "; ".join(dict.fromkeys(refusals))))
    reason = backend.needs_naming(kinds[0])
    if reason and builds.BUILD_REMEDY in reason:
        return Survey(bars, Outcome("skipped", reason))
    return Survey(bars, None, reason)


def run_in(child: Child, row: Row, seconds: float, heeds_bars: bool = False) -> Outcome:
    try:
        outcome = child.call(seconds, _run, row, heeds_bars)
    except ChildFailed as failure:
        lacks_memory = failure.how == "raised" and trials.is_out_of_memory(failure)
        return Outcome("skipped", "out of memory") if lacks_memory else Outcome("failed", str(failure))
    if outcome.status == "failed":
        # A kernel that was wrong may have written anywhere.
        child.stop()
    return outcome


def _run(row: Row, heeds_bars: bool) -> Outcome:
    dtype = getattr(torch, row.dtype)
    try:
        # First, so that its own failure cannot be taken for the back end's.
        check = _check(row)
        exact = _both_passes(check.exact, [x.double() for x in check.inputs])
    except Exception as error:
        return Outcome("skipped", f"the float64 reference failed: {summary(error)}")
    with session.under(session.only(row.op, row.backend)._replace(heeds_bars=heeds_bars)):
        ours = _both_passes(check.ours, check.inputs)
        route = router.last_route()
    assert route is not None
    if reason := route.barred.get(row.backend):
        has_failed = reason.startswith((vetting.FAILED, verify_failures.FAILED))
        return Outcome("failed" if has_failed else "skipped", reason)
    if route.backend is None:
        return Outcome("refused", "; ".join(r.removeprefix(f"{row.backend}: ") for r in route.reasons))
    names = ["the output"] * (len(exact) - len(check.names)) + [
        f"the {name} gradient" for name in check.names
    ]
    tolerance = for_rope(dtype) if row.op == "rope" else for_attention(dtype)
    results = list(zip(names, ours, exact, strict=True))
    try:
        errors = [expect_close(*result, tolerance) for result in results]
        for result in results if row.op == "attention" else ():
            expect_close_throughout(*result, tolerance)
    except WrongResult as error:
        return Outcome("failed", str(error))
    return Outcome("passed", error=max(errors))


def _check(row: Row) -> Check:
    device, dtype = session.best_device(), getattr(torch, row.dtype)
    length = _SMALL if row.size == "small" else _TRAINING_ON_A_CPU if device.type == "cpu" else _TRAINING
    # Unseeded, so that a kernel which writes nothing cannot find an earlier answer in recycled memory.
    torch.seed()
    return CASES[row.op][row.case].check(lambda *shape: torch.randn(shape, device=device).to(dtype), length)


def _both_passes(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    if (outs := function(*leaves)) is None:
        return []
    generator = torch.Generator(leaves[0].device).manual_seed(0)
    # Every dtype holds these exactly.
    grads = [torch.randn(y.shape, generator=generator, device=y.device).mul(16).round().div(16) for y in outs]
    gradients = torch.autograd.grad(
        outs, leaves, [grad.to(y.dtype) for grad, y in zip(grads, outs, strict=True)]
    )
    return [*(y.detach() for y in outs), *gradients]

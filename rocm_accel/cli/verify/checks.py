"""Running the rows of ``verify``, in its child process."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from rocm_accel import registry
from rocm_accel.measuring import session
from rocm_accel.registry import DIRECT
from rocm_accel.reporting.reasons import Code, Reason
from rocm_accel.routing import router, samples, verdicts
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.tolerance import WrongResult
from rocm_accel.system.child_process import Child, ChildFailed
from rocm_accel.system.errors import is_out_of_memory, summary

#: The small length is no multiple of any block size.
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
    """What is known of a row before any kernel runs."""

    #: A failure of the row is stored under these names.
    failure_names: list[str]
    #: The outcome is None where the row has to be run.
    outcome: Outcome | None
    only_when_named: bool = False


def survey(rows: Sequence[Row]) -> list[Survey]:
    @functools.cache
    def kinds(row: Row) -> list[Any]:
        return [call.kind() for call in _sample(row).calls]

    # The kinds depend on neither the back end nor the size.
    return [_survey(row, kinds(row._replace(backend="", size="small"))) for row in rows]


def _survey(row: Row, kinds: Sequence[Any]) -> Survey:
    names = [verdicts.failure_name(row.op, row.backend, kind) for kind in kinds]
    reasons = router.refusals(registry.backend(row.op, row.backend), kinds, Baseline.UNFUSED, is_chosen=False)
    if any(reason.code not in router.OVERRIDABLE for reason in reasons):
        return Survey(names, Outcome("refused", _joined(reasons)))
    if any(reason.code is Code.NOT_BUILT for reason in reasons):
        return Survey(names, Outcome("skipped", _joined(reasons)))
    return Survey(names, None, bool(reasons) or row.backend in registry.op(row.op).only_when_named)


NO_MEMORY = Outcome("skipped", "out of memory")


def run_in(child: Child, row: Row, seconds: float, heeds_verify: bool = False) -> Outcome:
    try:
        outcome = child.call(seconds, _run, row, heeds_verify)
    except ChildFailed as failure:
        lacks_memory = failure.how == "raised" and is_out_of_memory(failure)
        return NO_MEMORY if lacks_memory else Outcome("failed", str(failure))
    if outcome.status == "failed":
        # A kernel that was wrong may have written anywhere.
        child.stop()
    return outcome


def _run(row: Row, heeds_verify: bool) -> Outcome:
    # Other workers need the last row's memory.
    torch.cuda.empty_cache()
    try:
        # The reference runs first, so that its own failure cannot be taken for the back end's.
        sample = _sample(row)
        exact = samples.exact_results(sample)
    except Exception as error:
        return Outcome("skipped", f"the float64 reference failed: {summary(error)}")
    with session.under(session.only(row.op, row.backend, hosts=(), heeds_verify=heeds_verify)):
        route = router.find(DIRECT, row.op, sample.calls)
    if reasons := route.reasons_against(row.backend):
        if reasons[0].code is Code.FAILED:
            return Outcome("failed", _joined(reasons))
        return Outcome("refused" if reasons[0].code is Code.UNSUPPORTED else "skipped", _joined(reasons))
    try:
        return Outcome("passed", error=samples.check(sample, route.backend, exact))
    except WrongResult as error:
        return Outcome("failed", str(error))


def _sample(row: Row) -> samples.Sample:
    device = session.best_device()
    length = _SMALL if row.size == "small" else _TRAINING_ON_A_CPU if device.type == "cpu" else _TRAINING
    inputs = samples.Inputs(device, getattr(torch, row.dtype))
    return registry.cases(row.op).CASES[row.case].sample(inputs, length)


def _joined(reasons: Iterable[Reason]) -> str:
    return "; ".join(map(str, reasons))

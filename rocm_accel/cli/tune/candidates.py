"""Timing one job's candidates, in the child process of ``tune``."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rocm_accel import registry
from rocm_accel.benchmarks import session
from rocm_accel.benchmarks.comparison import Comparison, Contender
from rocm_accel.benchmarks.timing import measure
from rocm_accel.benchmarks.workloads import Job, routes_of
from rocm_accel.child_process import is_out_of_memory
from rocm_accel.plan_file import Plan
from rocm_accel.reasons import Reason, unsupported
from rocm_accel.routing import router
from rocm_accel.settings import HOST, Settings

#: Enough steps between two waits for the device that the wait itself does not count.
_SAMPLE_SECONDS, _TINY_SAMPLE_SECONDS, _MOST_STEPS = 0.01, 0.002, 500
#: Many short turns, because most of these calls are bound by the CPU, whose pace drifts.
_ROUNDS, _ROUNDS_IN_DOUBT, _SAMPLES = 6, 30, 2
MOST_OVER_BEST = 1.03
_PLANNED = "with the plan"


class Timing(NamedTuple):
    #: By candidate, for those that ran and were right.
    seconds: dict[str, float]
    #: By candidate, the standard error of its time.
    noise: dict[str, float]
    #: By candidate, for those that were wrong or failed.
    problems: dict[str, str]
    #: By back end, why it did not take the call.
    absent: dict[str, list[Reason]]
    words: frozenset[str] = frozenset()
    size: int = 0
    #: The candidate that runs without a plan.
    default: str = HOST


def try_backend(job: Job, name: str) -> tuple[frozenset[str], int] | list[Reason]:
    """The call's kind and size as a plan knows them, or why the back end does not take it."""
    # Strict, because the host's code may not even fit in memory.
    with _contender(job, name, session.only(job.op, name)._replace(strict=True)).prepare() as work:
        try:
            work()
        except router.NoBackend as error:
            return [reason for _, reason in error.reasons]
        requests = [route.request for route in router.routes_so_far() if route.name == name]
    if not requests or (request := requests[-1]) is None:
        return [unsupported("the call is not routed")]
    return registry.op(job.op).words_of(request.kinds, request.baseline), request.size


def time_candidates(job: Job, backends: Sequence[str]) -> Timing:
    """Where fp32 does not fit, vetting alone vouches for the results."""
    expected = []
    try:
        if not job.workload().is_random:
            expected = [y.detach().cpu() for y in _results_in_fp32(job)]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    rows = _measure(job, [_contender(job, name) for name in (HOST, *backends)], expected)
    right = [row for row in rows if not row["problem"]]
    return Timing(
        seconds={row["name"]: row["seconds"] for row in right},
        noise={row["name"]: row["noise"] for row in right},
        problems={row["name"]: row["problem"] for row in rows if row["problem"]},
        absent={},
        default=_default(job) if right else HOST,
    )


def _default(job: Job) -> str:
    try:
        routes = routes_of(job, session.only(job.op, HOST)._replace(named={}))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return HOST
    return routes[0][0] if routes else HOST


def time_plan(job: Job, best: str, plan: Plan) -> float | None:
    """The time with the plan over that of the best candidate, side by side. A miss is timed for longer."""
    planned = session.only(job.op, HOST)._replace(named={}, plan=plan)
    for rounds in (_ROUNDS, _ROUNDS_IN_DOUBT):
        _, row = _measure(job, [_contender(job, best), _contender(job, _PLANNED, planned)], [], rounds)
        if (ratio := row["time_over_baseline"]) is None or ratio <= MOST_OVER_BEST:
            break
    return ratio


def _contender(job: Job, name: str, settings: Settings | None = None) -> Contender:
    return Contender.of(
        name,
        lambda: job.workload().make(job.inputs()),
        functools.partial(session.under, settings or _settings_for(job, name)),
    )


def _settings_for(job: Job, name: str) -> Settings:
    """A host competes unpatched."""
    settings = session.only(job.op, name)
    return settings._replace(hosts=()) if name == HOST else settings


def _results_in_fp32(job: Job) -> Sequence[torch.Tensor]:
    with session.under(_settings_for(job, HOST)):
        return job.workload().make(job.inputs(widen=True))()


def _measure(
    job: Job, contenders: list[Contender], expected: list[torch.Tensor], rounds: int = _ROUNDS
) -> list[dict[str, Any]]:
    setup = job.setup()
    with contenders[-1].prepare() as work:
        work()
        step = session.wall_seconds(work, setup.device)
    steps = min(int((_TINY_SAMPLE_SECONDS if setup.small else _SAMPLE_SECONDS) / step) + 1, _MOST_STEPS)
    contenders = [contender._replace(checked=bool(expected)) for contender in contenders]
    return measure(Comparison(contenders, "step", expected, rounds, _SAMPLES, steps), setup)["results"]

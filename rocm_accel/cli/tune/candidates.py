"""Timing one job's candidates, in the child process of ``tune``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rocm_accel import registry
from rocm_accel.libraries.tile import Tile
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Contender
from rocm_accel.measuring.timing import measure
from rocm_accel.measuring.workloads import Job, routes_of
from rocm_accel.registry import HOST_BACKEND
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing import router
from rocm_accel.routing.plan_file import Kernel, Plan
from rocm_accel.settings import Settings
from rocm_accel.system.child_process import is_out_of_memory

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
    default: str = HOST_BACKEND


class Candidate(NamedTuple):
    """A back end, or the host, with the tiles of a plan."""

    backend: str
    plan: Plan | None = None

    def settings(self, job: Job) -> Settings:
        """A host competes unpatched."""
        settings = session.only(job.op, self.backend)._replace(plan=self.plan)
        return settings._replace(hosts=()) if self.backend == HOST_BACKEND else settings


def try_candidate(job: Job, candidate: Candidate) -> router.Request | list[Reason]:
    """The call as routing knows it, or why the back end does not take it."""
    # Strict, because the host's code may not even fit in memory.
    with _contender(job, "", candidate.settings(job)._replace(strict=True)).prepare() as work:
        try:
            work()
        except router.NoBackend as error:
            return [reason for _, reason in error.reasons]
        requests = [route.request for route in router.routes_so_far() if route.name == candidate.backend]
    return requests[-1] if requests and requests[-1] else [unsupported("the call is not routed")]


def tile_choices(job: Job, name: str) -> dict[Kernel, list[Tile]]:
    if isinstance(request := try_candidate(job, Candidate(name)), list):
        return {}
    return {
        Kernel(job.op, name, str(kind.dtype).removeprefix("torch."), kernel): tiles
        for kind in request.kinds
        for kernel, tiles in registry.backend(job.op, name).tile_choices(kind, request.size).items()
    }


def time_candidates(job: Job, takers: Mapping[str, Candidate], host_competes: bool = True) -> Timing:
    """Where fp32 does not fit, vetting alone vouches for the results."""
    expected = []
    try:
        if not job.workload().is_random:
            expected = [y.detach().cpu() for y in _results_in_fp32(job)]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    host = _contender(job, HOST_BACKEND, Candidate(HOST_BACKEND).settings(job))._replace(timed=host_competes)
    others = [_contender(job, name, x.settings(job)) for name, x in takers.items()]
    rows = _measure(job, [host, *others], expected)
    right = [row for row in rows if row["seconds"] is not None]
    return Timing(
        seconds={row["name"]: row["seconds"] for row in right},
        noise={row["name"]: row["noise"] for row in right},
        problems={row["name"]: row["problem"] for row in rows if row["problem"]},
        absent={},
        default=_default(job) if right and host_competes else HOST_BACKEND,
    )


def _default(job: Job) -> str:
    try:
        routes = routes_of(job, session.only(job.op, HOST_BACKEND)._replace(named={}))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return HOST_BACKEND
    return routes[0][0] if routes else HOST_BACKEND


def time_plan(job: Job, best: str, plan: Plan) -> float | None:
    """The time with the plan over that of the best candidate, side by side. A miss is timed for longer."""
    planned = session.only(job.op, HOST_BACKEND)._replace(named={}, plan=plan)
    rival = _contender(job, best, Candidate(best, plan._replace(choices=())).settings(job))
    for rounds in (_ROUNDS, _ROUNDS_IN_DOUBT):
        _, row = _measure(job, [rival, _contender(job, _PLANNED, planned)], [], rounds)
        if (ratio := row["time_over_baseline"]) is None or ratio <= MOST_OVER_BEST:
            break
    return ratio


def _contender(job: Job, name: str, settings: Settings) -> Contender:
    return Contender.of(name, lambda: job.workload().make(job.inputs()), lambda: session.under(settings))


def _results_in_fp32(job: Job) -> Sequence[torch.Tensor]:
    with session.under(Candidate(HOST_BACKEND).settings(job)):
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

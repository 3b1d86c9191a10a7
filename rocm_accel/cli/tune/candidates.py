"""Timing one job's candidates, in the child process of ``tune``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from rocm_accel import registry
from rocm_accel.libraries.tile import Tile
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, measure, wall_samples
from rocm_accel.measuring.workloads import Job, routes_of
from rocm_accel.registry import HOST_BACKEND
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing import router
from rocm_accel.routing.plan_file import Kernel, Plan
from rocm_accel.system.errors import is_out_of_memory

#: A sample runs enough steps between two waits for the device that the wait itself does not count.
_SAMPLE_SECONDS, _TINY_SAMPLE_SECONDS, _MOST_STEPS = 0.01, 0.002, 500
#: The turns are many and short, because most of these calls are bound by the CPU, whose pace drifts.
_ROUNDS, _ROUNDS_IN_DOUBT, _SAMPLES = 6, 30, 2
MOST_OVER_BEST = 1.03


class Timing(NamedTuple):
    """How one job's candidates fared, by their names."""

    #: Only those that ran and were right have a time, and its standard error as their noise.
    seconds: dict[str, float]
    noise: dict[str, float]
    problems: dict[str, str]
    #: These did not take the call, for these reasons.
    absent: dict[str, list[Reason]]
    words: frozenset[str] = frozenset()
    size: int = 0
    #: This candidate runs without a plan.
    default: str = HOST_BACKEND


class Candidate(NamedTuple):
    """A back end, or the host, with the tiles of a plan."""

    backend: str
    plan: Plan | None = None

    def contender(self, job: Job, name: str = "", **changes: Any) -> Contender:
        # A host competes unpatched.
        changes |= {"hosts": ()} if self.backend == HOST_BACKEND else {}
        settings = session.only(job.op, self.backend, plan=self.plan, **changes)
        return Contender(name, job.work, lambda: session.under(settings))


def try_candidate(job: Job, candidate: Candidate) -> router.Request | list[Reason]:
    """Gives the call as routing knows it, or why the back end does not take it."""
    # It is strict, because the host's code may not even fit in memory.
    contender = candidate.contender(job, strict=True)
    with contender.within():
        try:
            contender.make_work()()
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
    host = Candidate(HOST_BACKEND).contender(job, HOST_BACKEND)._replace(timed=host_competes)
    expected, default = [], HOST_BACKEND
    if not job.workload().is_random:
        with _if_memory_allows(), host.within():
            expected = [y.detach().cpu() for y in job.work(widen=True)()]
    rows = _measure(job, [host, *(x.contender(job, name) for name, x in takers.items())], expected)
    seconds, noise, problems = (
        {row["name"]: row[key] for row in rows if row[key] is not None}
        for key in ("seconds", "noise", "problem")
    )
    if seconds and host_competes:
        with _if_memory_allows():
            routes = routes_of(job, session.only(job.op, HOST_BACKEND, named={}))
            default = routes[0][0] if routes else HOST_BACKEND
    return Timing(seconds, noise, problems, {}, default=default)


def time_plan(job: Job, best: str, plan: Plan) -> float | None:
    """Gives the time with the plan over the best candidate's, side by side. A miss is timed for longer."""
    settings = session.only(job.op, HOST_BACKEND, named={}, plan=plan)
    planned = Contender("with the plan", job.work, lambda: session.under(settings))
    rival = Candidate(best, plan._replace(choices=())).contender(job, best)
    for rounds in (_ROUNDS, _ROUNDS_IN_DOUBT):
        _, row = _measure(job, [rival, planned], [], rounds)
        if (ratio := row["time_over_baseline"]) is None or ratio <= MOST_OVER_BEST:
            break
    return ratio


@contextlib.contextmanager
def _if_memory_allows() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise


def _measure(
    job: Job, contenders: list[Contender], expected: list[torch.Tensor], rounds: int = _ROUNDS
) -> list[dict[str, Any]]:
    device = session.best_device()
    with contenders[-1].within():
        (work := contenders[-1].make_work())()
        step = session.wall_seconds(work, device)
    steps = min(int((_TINY_SAMPLE_SECONDS if job.small else _SAMPLE_SECONDS) / step) + 1, _MOST_STEPS)
    contenders = [contender._replace(checked=bool(expected)) for contender in contenders]
    clock = functools.partial(wall_samples, device=device, repeats=steps, samples=_SAMPLES)
    return measure(contenders, expected, job.dtype, clock, 1 if job.small else rounds)

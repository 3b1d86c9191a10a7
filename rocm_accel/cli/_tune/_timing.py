"""Timing one job's candidates, in the child process of ``tune``."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._settings import HOST, Settings
from ..._traits import Traits
from ..._tuned_plan import TunedPlan
from ...routing import _router, _trials, _tuning
from .. import _session
from .._contest import Case, Contender
from .._measure import measure
from .._workloads import Job
from .._workloads._workload import Inputs

#: Enough steps between two waits for the device that the wait itself does not count.
_SAMPLE_SECONDS, _TINY_SAMPLE_SECONDS, _MOST_STEPS = 0.02, 0.002, 500
_PLANNED = "with the plan"


class Timing(NamedTuple):
    #: By candidate, for those that ran and were right.
    seconds: dict[str, float]
    #: By candidate, for those that were wrong or raised.
    problems: dict[str, str]
    traits: Traits = frozenset()
    size: int = 0
    #: Why there was nothing to choose between.
    skipped: str | None = None


def time_candidates(job: Job, backends: Sequence[str]) -> Timing:
    try:
        expected = [y.detach().cpu() for y in _work(job, HOST, torch.float32)]
        requests = {name: request for name in backends if (request := _served_by(job, name))}
    except Exception as error:
        if not _trials.is_out_of_memory(error):
            raise
        return Timing({}, {}, skipped="out of memory")
    if not requests:
        return Timing({}, {}, skipped="no back end takes it")
    rows = _measure(job, [_contender(job, name) for name in (HOST, *requests)], expected)
    request = next(iter(requests.values()))
    return Timing(
        {row["name"]: row["seconds"] for row in rows if not row["problem"]},
        {row["name"]: row["problem"] for row in rows if row["problem"]},
        _tuning.traits_of(job.op, request.kinds, request.rival),
        request.size,
    )


def time_plan(job: Job, best: str, plan: TunedPlan) -> float | None:
    """The time with the plan over that of the best candidate, side by side."""
    planned = _session.only(job.op, HOST)._replace(named={}, plan=plan)
    contenders = [_contender(job, best), _contender(job, _PLANNED, planned)]
    return _measure(job, [contender._replace(checked=False) for contender in contenders], [])[1][
        "time_over_baseline"
    ]


def _contender(job: Job, name: str, settings: Settings | None = None) -> Contender:
    return Contender.of(
        name,
        lambda: job.workload().make(Inputs(job.rig())),
        functools.partial(_session.under, settings or _settings_for(job, name)),
    )


def _settings_for(job: Job, name: str) -> Settings:
    """A host competes unpatched."""
    settings = _session.only(job.op, name)
    return settings._replace(hosts=()) if name == HOST else settings


def _work(job: Job, name: str, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    with _session.under(_settings_for(job, name)):
        return job.workload().make(Inputs(job.rig(), dtype))()


def _served_by(job: Job, name: str) -> _router.Request | None:
    with _contender(job, name).prepare() as work:
        work()
        route = _router.last_route()
    return route.request if route and route.name == name else None


def _measure(job: Job, contenders: list[Contender], expected: list[torch.Tensor]) -> list[dict[str, Any]]:
    rig = job.rig()
    with contenders[-1].prepare() as work:
        work()
        step = _session.wall_seconds(work, rig.device)
    steps = min(int((_TINY_SAMPLE_SECONDS if rig.small else _SAMPLE_SECONDS) / step) + 1, _MOST_STEPS)
    return measure(Case(contenders, "step", expected, queued=steps), rig)["results"]

"""Routing an attention call, uncut or by its schedule, and binding it to its back end."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, determinism
from rocm_accel.ops.attention.launches import ScheduledCall, outline
from rocm_accel.ops.attention.masking import Masking
from rocm_accel.ops.attention.schedules import Schedule
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route
from rocm_accel.running import contexts
from rocm_accel.running.binding import Binding, Run, layouts
from rocm_accel.running.runner import KnownCalls

#: Kernels hold the scale in fp32 and multiply it further, so one near that type's least would become zero.
SMALLEST_SCALE = 1e-30
#: Each known call holds its schedule's tensors, and a step has only a few schedules.
_known = KnownCalls(32)
_uncut = router.RouteCache(32)


def run(
    host: str,
    whole: AttentionCall,
    masking: Masking,
    sinks: Tensor | None = None,
    baseline: Baseline = Baseline.UNFUSED,
) -> Tensor | Route:
    """Gives the output, or the route to the host's own code."""
    tensors = whole.query, whole.key, whole.value, whole.bias, sinks
    like = host, baseline, whole.scale, whole.dropout, whole.softcap, switches(), *layouts(tensors)
    if (uncut := masking.uncut()) is not None:
        bound = _known_run(uncut, like)
        if not bound and (route := find_uncut(host, whole, uncut, baseline)):
            bound = _learn(route.count(), whole, uncut, like)
        if bound:
            return bound(*tensors, masking.ranges())
    if not (bound := _known_run(schedule := masking.cut(), like)):
        if (route := choose(host, whole, schedule, baseline)).backend is None or isinstance(schedule, str):
            return route
        bound = _learn(route, whole, schedule, like)
    return bound(*tensors, None)


def _known_run(schedule: Schedule | str, like: Hashable) -> Run | None:
    """Counts a repeated call. The entry holds its schedule, so no other can get that id."""
    counter, (backend, bound, _) = _known.get((id(schedule), like), (None, (None, None, None)))
    if backend is None or not backend.has_usual_switches():
        return None
    counter.calls += 1
    return bound


def _learn(route: Route, whole: AttentionCall, schedule: Schedule, like: Hashable) -> Run:
    bound = bind(route.backend, whole, schedule)
    _known.remember((id(schedule), like), route, whole, (route.backend, bound, schedule))
    return bound


def switches() -> Hashable:
    """Gives those of torch's settings on which a route depends."""
    is_deterministic = torch.are_deterministic_algorithms_enabled() and determinism()
    return is_deterministic, contexts.current.sdpa_switches()


def bind(backend: AttentionBackend, whole: AttentionCall, schedule: Schedule) -> Run:
    """The function takes the query, key, value, bias, sinks and ranges."""
    options = schedule, whole.scale, whole.dropout, whole.softcap
    if schedule.launches[0].uncut:
        # It holds no tensor, so it serves every pass over a batch of this shape, whatever its mask.
        key = backend, *options, *[x.shape for x in whole[:3]]
        return (_uncut.get(key) or _uncut.keep(key, Binding(backend, ScheduledCall, *options))).run
    run_scheduled = Binding(backend, ScheduledCall, *options).run
    if not schedule.packed or whole.query.ndim == 3:
        return run_scheduled
    rows = whole.query.shape[:2]

    def run_flat(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
        out = run_scheduled(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), *others)
        return out.view(*rows, *out.shape[1:])

    return run_flat


def find_uncut(host: str, whole: AttentionCall, uncut: Schedule | None, baseline: Baseline) -> Route | None:
    """Gives the route, without counting a call, if the first back end in line takes calls uncut."""
    if uncut is None or not whole.scale > SMALLEST_SCALE:
        return None
    # Its launches may still find a back end, since they can be simpler than the whole.
    with contextlib.suppress(router.NoBackend):
        route = router.find(
            host, "attention", [outline(whole, uncut.launches[0])], baseline, only=_takes_uncut
        )
        return route if _takes_uncut(route.backend) else None
    return None


def _takes_uncut(backend: AttentionBackend | None) -> bool:
    return backend is not None and backend.takes_uncut


def choose(host: str, whole: AttentionCall, schedule: Schedule | str, baseline: Baseline) -> Route:
    """Routes and counts a cut call. A string in the place of a schedule says why there is none."""
    if isinstance(schedule, str):
        return router.leave_or_raise(host, "attention", schedule)
    if not schedule.launches:
        return router.leave(host, "attention", "no query sees a key")
    if not whole.scale > SMALLEST_SCALE:
        # Kernels hide a key by giving it -inf, and scale the scores afterwards.
        fault = "all but zero" if whole.scale > 0 else "not positive"
        return router.leave_or_raise(host, "attention", f"the scale is {fault}")
    return router.choose(
        host, "attention", [outline(whole, launch) for launch in schedule.launches], baseline
    )

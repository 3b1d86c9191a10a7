"""Routing an attention call whose schedule is known, and binding it to its back end."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, determinism
from rocm_accel.ops.attention.launches import ScheduledCall, outline
from rocm_accel.ops.attention.schedules import Schedule
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route
from rocm_accel.running.binding import Binding, Run, layouts
from rocm_accel.running.runner import KnownCalls

#: Kernels hold the scale in fp32 and multiply it further, so one near that type's least would become zero.
SMALLEST_SCALE = 1e-30
#: Each known call holds its schedule's tensors, and a step has only a few schedules.
_known = KnownCalls(32)


def run(
    host: str,
    whole: AttentionCall,
    schedule: Schedule,
    sinks: Tensor | None = None,
    baseline: Baseline = Baseline.UNFUSED,
) -> Tensor | Route:
    """Gives the output, or the route to the host's own code.

    ``whole`` holds the uncut tensors, and the schedule their windows and lengths.
    """
    tensors = whole.query, whole.key, whole.value, whole.bias, sinks
    # The bound function holds the schedule, so no other can get its id.
    key: Hashable = host, id(schedule), baseline, whole.scale, whole.dropout, switches(), *layouts(tensors)
    if known := _known.get(key):
        counter, (backend, bound) = known
        if backend.has_usual_switches():
            counter.calls += 1
            return bound(*tensors)
    if (route := choose(host, whole, schedule, baseline)).backend is None:
        return route
    bound = bind(route.backend, whole, schedule)
    _known.remember(key, route, whole, (route.backend, bound))
    return bound(*tensors)


def switches() -> Hashable:
    """Gives those of torch's settings on which a route depends."""
    is_deterministic = torch.are_deterministic_algorithms_enabled() and determinism()
    return (
        is_deterministic,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
    )


def bind(backend: AttentionBackend, whole: AttentionCall, schedule: Schedule) -> Run:
    """The function takes the query, key, value, bias and sinks."""
    run_scheduled = Binding(backend, ScheduledCall, schedule, whole.scale, whole.dropout).run
    if not schedule.packed or whole.query.ndim == 3:
        return run_scheduled
    rows = whole.query.shape[:2]

    def run_flat(query: Tensor, key: Tensor, value: Tensor, bias: Any, sinks: Any) -> Tensor:
        out = run_scheduled(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), bias, sinks)
        return out.view(*rows, *out.shape[1:])

    return run_flat


def choose(host: str, whole: AttentionCall, schedule: Schedule | str, baseline: Baseline) -> Route:
    """Routes and counts the call. A string in the place of a schedule says why there is none."""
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

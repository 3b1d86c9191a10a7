"""Routing a call of the experts, and running its two projections."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rocm_accel.ops.experts.activation import IDENTITY, Activation, Function
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.call import ExpertsCall
from rocm_accel.ops.experts.projections import Down, Up
from rocm_accel.routing import router
from rocm_accel.running.binding import Binding, Run, layouts
from rocm_accel.running.runner import KnownCalls
from rocm_accel.system.devices import allows_tf32

_known = KnownCalls()


def run(host: str, call: ExpertsCall) -> Tensor | str | None:
    """Gives the result, or what is wrong with the call's tensors, or None where no back end takes it."""
    # A caller's own function stays out of the key, which would keep its module alive.
    activation = isinstance(call.activation, Activation) and call.activation
    key = host, activation, allows_tf32(call.x.device, call.x.dtype), *layouts(call[:-1])
    if known := _known.get(key):
        counter, bound = known
        counter.calls += 1
    elif fault := call.why_malformed():
        return fault
    else:
        route = router.choose(host, "experts", (call,))
        bound = _known.remember(key, route, call, route.backend and bind(route.backend, call))
    return bound and bound(*call)


def bind(backend: ExpertsBackend, call: ExpertsCall) -> Run:
    """The function takes all of a call's fields."""
    is_fused = isinstance(call.activation, Activation)
    up, down = Binding(backend, Up), Binding(backend, Down, call.activation if is_fused else IDENTITY)

    def run(*fields: Any) -> Tensor:
        x, index, routing_weights, up_weight, down_weight, up_bias, down_bias, function = fields
        groups = backend.sort(index.contiguous(), up_weight.shape[0])
        projected = up.run(x, up_weight, up_bias, *groups)
        if not is_fused:
            projected = activated(function, projected, down_weight)
        return down.run(projected, down_weight, down_bias, routing_weights, *groups)

    return run


def activated(function: Function, projected: Tensor, down_weight: Tensor) -> Tensor:
    hidden, shape = function(projected), (projected.shape[0], down_weight.shape[2])
    if hidden.shape != shape or hidden.device != projected.device:
        found = f"{list(hidden.shape)} on {hidden.device}"
        raise ValueError(f"activation must return {list(shape)} on {projected.device}, not {found}")
    return hidden.to(projected.dtype)

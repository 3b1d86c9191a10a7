"""The experts under ``torch.compile``.

Sorting and the two projections are custom ops, which stay in the graph whatever the routing is. The
activation is traced. The back end is chosen and vetted while tracing, so the ops never wait for the device.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel import registry
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.call import ExpertsCall, ExpertsKind, is_transposed
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.ops.experts.projections import Down, Up
from rocm_accel.ops.experts.runner import activated
from rocm_accel.registry import DIRECT
from rocm_accel.routing import router
from rocm_accel.routing.backend import Wanted
from rocm_accel.running import custom_op
from rocm_accel.system.devices import allows_tf32
from rocm_accel.system.threads import on_fresh_thread
from rocm_accel.system.torch_internals import are_functorch_transforms_active

#: Looking at the number of tokens would recompile for each. So a plan's choice for this many is followed.
_TYPICAL_TOKENS = 8192
_NO_BACKEND = -1
#: torch 2.6 cannot tell.
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


def run(host: str, call: ExpertsCall) -> Tensor | None:
    """Gives None if no back end takes the call."""
    experts, width, intermediate = (operator.index(size) for size in call.down_weight.shape)
    # Only a branch makes a constant of a comparison of symbolic sizes, which bool() leaves symbolic.
    gated = True if call.up_weight.shape[1] != intermediate else False  # noqa: SIM210
    transposed = True if is_transposed(call.up_weight) else False  # noqa: SIM210
    flags = gated, call.up_bias is not None, call.down_bias is not None, transposed
    sizes = experts, operator.index(call.expert_index.shape[1]), width, intermediate
    route = _find_route(router.settings_token, host, call.x.device, call.x.dtype, *sizes, *flags)
    if route == _NO_BACKEND:
        return None
    x, index, routing_weights, up_weight, down_weight, up_bias, down_bias, _ = call
    groups = _sort(route, index, experts)
    # The model may edit its input afterwards. If it does not, the compiler drops this copy.
    projected = _UP.run(Up(x.clone(), up_weight, up_bias, *groups), route)
    hidden = activated(call.activate, projected, down_weight)
    return _DOWN.run(Down(hidden, down_weight, down_bias, routing_weights, *groups), route)


class _TracedCall(NamedTuple):
    """All that routing asks of a call."""

    traced: ExpertsKind

    def kind(self) -> ExpertsKind:
        return self.traced

    def size(self) -> int:
        return _TYPICAL_TOKENS * self.traced.top_k


@torch.compiler.assume_constant_result
def _find_route(
    settings_token: str, host: str, device: torch.device, dtype: torch.dtype, *fields: Any
) -> int:
    # In traced code, the compiler of torch 2.11 would answer that it is always exporting.
    if _is_exporting() or are_functorch_transforms_active():
        router.leave(host, "experts", "the model is being exported, or a torch.func transform is active")
        return _NO_BACKEND
    if host != DIRECT and (reason := router.why_unrouted(device)):
        router.leave(host, "experts", reason)
        return _NO_BACKEND
    kind = ExpertsKind._make((device, dtype, *fields, allows_tf32(device, dtype), None))
    # The tracing thread cannot make real tensors.
    route = on_fresh_thread(lambda: router.find(host, "experts", [_TracedCall(kind)]))
    if route.backend is None and host != DIRECT:
        route.count()
        return _NO_BACKEND
    return custom_op.number_of(route)


class _Projection(custom_op.CustomOp):
    def empty_results(self, call: Up | Down, wanted: Wanted) -> list[Tensor]:
        rows = call.order.numel() if isinstance(call, Up) else call.order.shape[0]
        return [call[0].new_empty((rows, call.weight.shape[1]))]

    def backend(self, call: Any, route: int, is_forward: bool) -> ExpertsBackend:
        # The public function has no host to fall back on, and its reference would break the graph.
        return super().backend(call, route, is_forward) or registry.backend(self.op, "torch")


def _count_and_sort(route: int, expert_index: Tensor, experts: int) -> tuple[Tensor, ...]:
    custom_op.route_numbered(route)[0].calls += 1
    return tuple(_UP.backend(None, route, True).sort(expert_index.contiguous(), experts))


_UP = _Projection("experts_up", "experts", Up, ExpertsBackend.reference)
_DOWN = _Projection("experts_down", "experts", Down, ExpertsBackend.reference)
_sort = custom_op.define(
    "experts_sort",
    "(int route, Tensor expert_index, SymInt experts) -> (Tensor, Tensor, Tensor)",
    _count_and_sort,
    lambda route, expert_index, experts: tuple(Groups.empty(expert_index, experts)),
    waits=False,
)

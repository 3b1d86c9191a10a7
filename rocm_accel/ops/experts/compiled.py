"""The experts under ``torch.compile``.

Sorting and the products are ``torch.library`` ops, which stay in the graph whatever the routing is. The
activation and the sums are traced as their formulas, so the compiler fuses them. The back end is chosen and
vetted while tracing.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.ops.experts import runner
from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.backends.pytorch import TorchExperts, sorted_scales, unsorted
from rocm_accel.ops.experts.call import ExpertsCall, ExpertsKind, allows_tf32, is_transposed
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.ops.precision import working_dtype
from rocm_accel.routing import router
from rocm_accel.settings import DIRECT
from rocm_accel.threads import on_fresh_thread
from rocm_accel.torch_internals import are_functorch_transforms_active

#: Looking at the number of tokens would recompile for each. So a plan's choice for this many is followed.
_TYPICAL_TOKENS = 8192
_NO_BACKEND = -1
#: An op takes no Python object, so a graph names its route by a position in this list.
_routes: list[router.Route] = []


def run(host: str, call: ExpertsCall) -> Tensor | None:
    """None if no back end takes the call."""
    experts, width, intermediate = (operator.index(size) for size in call.down_weight.shape)
    top_k, gated = operator.index(call.expert_index.shape[1]), bool(call.up_weight.shape[1] != intermediate)
    flags = gated, call.up_bias is not None, call.down_bias is not None, bool(is_transposed(call.up_weight))
    sizes = experts, top_k, width, intermediate
    route = _find_route(router.settings_token, host, call.x.device, call.x.dtype, *sizes, *flags)
    if route == _NO_BACKEND:
        return None
    return runner.run(_Ops(route), call._replace(activation=call.activate))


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
    # Not in traced code, where the compiler of torch 2.11 answers that it is always exporting.
    if torch.compiler.is_exporting() or are_functorch_transforms_active():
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
    if route not in _routes:
        _routes.append(route)
    return _routes.index(route)


class _Ops(TorchExperts):
    def __init__(self, route: int) -> None:
        self._route = route

    def sort(self, expert_index: Tensor, experts: int) -> Groups:
        return Groups(*_sort(self._route, expert_index, experts))

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, gather: bool) -> Tensor:
        return _matmul(self._route, x, weight, bias, list(groups), gather)

    def weight_gradient(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        return _weight_gradient(self._route, left, right, list(groups))

    def bias_gradient(self, grad: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
        return _bias_gradient(self._route, grad, routing_weights, list(groups))

    def activate_backward(
        self,
        projected: Tensor,
        grad_hidden: Tensor,
        routing_weights: Tensor,
        groups: Groups,
        activation: Activation,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The activation has already run, and the compiler differentiates it."""
        scales, dtype = sorted_scales(routing_weights, groups), projected.dtype
        products = grad_hidden.to(working_dtype(dtype)) * projected
        grad_routing = unsorted(products.sum(1), groups).view(routing_weights.shape)
        return (scales * grad_hidden).to(dtype), (scales * projected).to(dtype), grad_routing


@torch.library.custom_op("rocm_accel::experts_sort", mutates_args=())
def _sort(route: int, expert_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    _routes[route].count()
    return (*_backend(route).sort(expert_index.contiguous(), experts),)


@torch.library.custom_op("rocm_accel::experts_matmul", mutates_args=())
def _matmul(
    route: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: list[Tensor], gather: bool
) -> Tensor:
    return _backend(route).matmul(x.contiguous(), weight, _contiguous(bias), Groups(*groups), gather)


@torch.library.custom_op("rocm_accel::experts_weight_gradient", mutates_args=())
def _weight_gradient(route: int, left: Tensor, right: Tensor, groups: list[Tensor]) -> Tensor:
    backend = _backend(route)
    return backend.weight_gradient(left.contiguous(), right.contiguous(), Groups(*groups))


@torch.library.custom_op("rocm_accel::experts_bias_gradient", mutates_args=())
def _bias_gradient(route: int, grad: Tensor, routing_weights: Tensor | None, groups: list[Tensor]) -> Tensor:
    backend = _backend(route)
    return backend.bias_gradient(grad.contiguous(), _contiguous(routing_weights), Groups(*groups))


def _backend(route: int) -> ExpertsBackend:
    """The public function has no host to fall back on, and its reference would break the graph."""
    return _routes[route].backend or TorchExperts()


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    """The compiler may lay out an op's arguments as it likes."""
    return None if tensor is None else tensor.contiguous()


@_sort.register_fake
def _(route: int, expert_index: Tensor, experts: int) -> tuple[Tensor, ...]:
    return tuple(Groups.empty(expert_index, experts))


@_matmul.register_fake
def _(
    route: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: list[Tensor], gather: bool
) -> Tensor:
    return x.new_empty((Groups(*groups).order.numel(), weight.shape[1]))


@_weight_gradient.register_fake
def _(route: int, left: Tensor, right: Tensor, groups: list[Tensor]) -> Tensor:
    return left.new_empty((Groups(*groups).experts, left.shape[1], right.shape[1]))


@_bias_gradient.register_fake
def _(route: int, grad: Tensor, routing_weights: Tensor | None, groups: list[Tensor]) -> Tensor:
    return grad.new_empty((Groups(*groups).experts, grad.shape[1]))

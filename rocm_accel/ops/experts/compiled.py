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
from rocm_accel.ops.experts.activation import IDENTITY, Activation
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.backends.pytorch import TorchExperts, sorted_scales, unsorted
from rocm_accel.ops.experts.call import ExpertsCall, ExpertsKind, allows_tf32, is_transposed
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.registry import DIRECT
from rocm_accel.routing import router
from rocm_accel.system.threads import on_fresh_thread
from rocm_accel.system.torch_internals import are_functorch_transforms_active

#: Looking at the number of tokens would recompile for each. So a plan's choice for this many is followed.
_TYPICAL_TOKENS = 8192
_NO_BACKEND = -1
#: torch 2.6 cannot tell.
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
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
    x, index, routing_weights, up_weight, down_weight, up_bias, down_bias, _ = call
    projected, *groups = _project_up(route, x, up_weight, up_bias, index)
    hidden = runner.activate_in_pytorch(call, projected)
    return _project_down(route, hidden, down_weight, down_bias, routing_weights, index, *groups)


# These two keep Dynamo out of our autograd functions. In torch 2.11 it drops the gradient of one whose last
# step returns its own argument, as .to() may (pytorch#180642).
@torch.compiler.allow_in_graph
def _project_up(route: int, *tensors: Any) -> tuple[Tensor, ...]:
    projected, groups = runner.project_up(_Ops(route), *tensors)
    return projected, *groups


@torch.compiler.allow_in_graph
def _project_down(route: int, *tensors: Any) -> Tensor:
    hidden, weight, bias, routing_weights, index, *groups = tensors
    return runner.project_down(
        _Ops(route), hidden, weight, bias, routing_weights, index, IDENTITY, Groups(*groups)
    )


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


def _custom_op(name: str, arguments: str, results: str = "Tensor") -> Any:
    """The compiler may lay out an op's arguments as it likes, so each op makes them contiguous."""
    # torch 2.6 cannot infer a schema from list[Tensor].
    schema = f"(int route, {arguments}) -> {results}"
    return torch.library.custom_op(f"rocm_accel::experts_{name}", mutates_args=(), schema=schema)


@_custom_op("sort", "Tensor expert_index, SymInt experts", "(Tensor, Tensor, Tensor)")
def _sort(route: int, expert_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    _routes[route].count()
    return (*_backend(route).sort(expert_index.contiguous(), experts),)


@_custom_op("matmul", "Tensor x, Tensor weight, Tensor? bias, Tensor[] groups, bool gather")
def _matmul(
    route: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: list[Tensor], gather: bool
) -> Tensor:
    return _backend(route).matmul(x.contiguous(), weight, runner.contiguous(bias), Groups(*groups), gather)


@_custom_op("weight_gradient", "Tensor left, Tensor right, Tensor[] groups")
def _weight_gradient(route: int, left: Tensor, right: Tensor, groups: list[Tensor]) -> Tensor:
    backend = _backend(route)
    return backend.weight_gradient(left.contiguous(), right.contiguous(), Groups(*groups))


@_custom_op("bias_gradient", "Tensor grad, Tensor? routing_weights, Tensor[] groups")
def _bias_gradient(route: int, grad: Tensor, routing_weights: Tensor | None, groups: list[Tensor]) -> Tensor:
    backend = _backend(route)
    return backend.bias_gradient(grad.contiguous(), runner.contiguous(routing_weights), Groups(*groups))


def _backend(route: int) -> ExpertsBackend:
    """The public function has no host to fall back on, and its reference would break the graph."""
    return _routes[route].backend or TorchExperts()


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

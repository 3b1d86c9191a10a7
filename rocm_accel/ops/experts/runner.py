"""Running the experts on a back end, with gradients.

The two projections are separate autograd functions, so that a caller's own activation can run between
them. Of the tensors with a row for each slot, only the up projection's result is saved.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rocm_accel.ops.experts.activation import IDENTITY, Activation
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.backends.pytorch import TorchExperts, group_of
from rocm_accel.ops.experts.call import ExpertsCall, is_transposed
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.running.edit_watch import kept_input, saved_tensors
from rocm_accel.running.plain_gradients import needs_plain_backward

_DIFFERENTIABLE = TorchExperts()


def run(backend: ExpertsBackend, call: ExpertsCall) -> Tensor:
    x, index, routing_weights, up_weight, down_weight, up_bias, down_bias, activation = call
    projected, groups = project_up(backend, x, up_weight, up_bias, index)
    if not isinstance(activation, Activation):
        projected, activation = activate_in_pytorch(call, projected), IDENTITY
    return project_down(
        backend, projected, down_weight, down_bias, routing_weights, index, activation, groups
    )


def project_up(
    backend: ExpertsBackend, x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor
) -> tuple[Tensor, Groups]:
    groups = backend.sort(index.contiguous(), weight.shape[0])
    function = _Up.apply if torch.is_grad_enabled() else _up
    return function(x.contiguous(), weight, contiguous(bias), groups, backend), groups


def activate_in_pytorch(call: ExpertsCall, projected: Tensor) -> Tensor:
    hidden, shape = call.activate(projected), (projected.shape[0], call.down_weight.shape[2])
    if hidden.shape != shape or hidden.device != call.x.device:
        found = f"{list(hidden.shape)} on {hidden.device}"
        raise ValueError(f"activation must return {list(shape)} on {call.x.device}, not {found}")
    return hidden.to(call.x.dtype).contiguous()


def project_down(
    backend: ExpertsBackend,
    projected: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing_weights: Tensor,
    index: Tensor,
    activation: Activation,
    groups: Groups,
) -> Tensor:
    bias, routing_weights = contiguous(bias), routing_weights.contiguous()
    function = _Down.apply if torch.is_grad_enabled() else _down
    return function(projected, weight, bias, routing_weights, index, activation, groups, backend)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _up(x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, backend: ExpertsBackend) -> Tensor:
    return backend.matmul(x, weight, bias, groups, gather=True)


def _down(
    projected: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing_weights: Tensor,
    index: Tensor,
    activation: Activation,
    groups: Groups,
    backend: ExpertsBackend,
) -> Tensor:
    hidden = projected if activation == IDENTITY else backend.activate(projected, activation)
    return backend.combine(
        backend.matmul(hidden, weight, bias, groups, gather=False), routing_weights, groups
    )


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, backend: ExpertsBackend
    ) -> Tensor:
        ctx.backend, ctx.input_edits = backend, None
        ctx.save_for_backward(kept_input(ctx, x) if weight.requires_grad else None, weight, *groups)
        return _up(x, weight, bias, groups, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *grouping = saved_tensors(ctx, "experts")
        backend, groups, grad = _backend_for(ctx, grad), Groups(*grouping), grad.contiguous()
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = backend.combine(
                backend.matmul(grad, weight.mT, None, groups, gather=False), None, groups
            )
        if ctx.needs_input_grad[1]:
            grad_weight = _weight_gradient(backend, weight, grad, backend.gather(x, groups), groups)
        if ctx.needs_input_grad[2]:
            grad_bias = backend.bias_gradient(grad, None, groups)
        return grad_x, grad_weight, grad_bias, None, None


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        routing_weights: Tensor,
        index: Tensor,
        activation: Activation,
        groups: Groups,
        backend: ExpertsBackend,
    ) -> Tensor:
        ctx.backend, ctx.activation = backend, activation
        experts = None if bias is None else group_of(index, bias.shape[0])
        ctx.save_for_backward(projected, weight, bias, routing_weights, experts, *groups)
        return _down(projected, weight, bias, routing_weights, index, activation, groups, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projected, weight, bias, routing_weights, experts, *grouping = ctx.saved_tensors
        backend, groups, grad = _backend_for(ctx, grad), Groups(*grouping), grad.contiguous()
        grad_projected, weighted_hidden, grad_routing = backend.activate_backward(
            projected,
            backend.matmul(grad, weight.mT, None, groups, gather=True),
            routing_weights,
            groups,
            ctx.activation,
        )
        grad_weight = grad_bias = None
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            grad_rows = backend.gather(grad, groups)
        if ctx.needs_input_grad[1]:
            grad_weight = _weight_gradient(backend, weight, grad_rows, weighted_hidden, groups)
        if ctx.needs_input_grad[2]:
            grad_bias = backend.bias_gradient(grad_rows, routing_weights, groups)
        if bias is not None and ctx.needs_input_grad[3]:
            # The routing weight scales the bias too. The extra column is for skipped slots.
            with torch.autocast("cuda" if grad.is_cuda else "cpu", enabled=False):
                by_expert = functional.pad(grad @ bias.T, (0, 1))
            grad_routing = grad_routing + by_expert.gather(1, experts)
        grad_routing = grad_routing.to(routing_weights.dtype)
        return grad_projected, grad_weight, grad_bias, grad_routing, None, None, None, None


def _backend_for(ctx: Any, grad: Tensor) -> ExpertsBackend:
    is_kernel = not isinstance(ctx.backend, TorchExperts)
    return _DIFFERENTIABLE if is_kernel and needs_plain_backward(grad) else ctx.backend


def _weight_gradient(
    backend: ExpertsBackend, weight: Tensor, grad: Tensor, x: Tensor, groups: Groups
) -> Tensor:
    """Laid out like the weight, so that autograd keeps it without a copy."""
    if is_transposed(weight):
        return backend.weight_gradient(x, grad, groups).mT
    return backend.weight_gradient(grad, x, groups)

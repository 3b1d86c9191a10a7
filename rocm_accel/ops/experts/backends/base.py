"""The steps that both projections are made of, in plain PyTorch. Kernels override them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.ops.experts.projections import Down, Up
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE, working_dtype
from rocm_accel.routing.backend import Backward, Forward, Limits, Recording, Wanted
from rocm_accel.running.plain_gradients import PlainBackend, on_tensors


class ExpertsBackend(PlainBackend):
    """Every tensor but a weight is contiguous. ``groups.py`` says what slots and sorted rows are."""

    limits = Limits(UP_TO_DOUBLE)
    #: These forward steps are differentiable, which serves second derivatives.
    reference = staticmethod(lambda call: call.forward(ExpertsBackend()))

    def bind_forward(self, call: Up | Down, wanted: Wanted) -> Forward:
        return on_tensors(lambda call: (call.forward(self),), call, len(wanted))

    def bind_backward(self, call: Up | Down, grads: Sequence[Any], wanted: Wanted) -> Backward:
        call_of = on_tensors(lambda call: call, call, len(wanted))
        return lambda grad, *tensors: (
            *call_of(*tensors).backward(self, grad.contiguous(), wanted),
            *[None] * 3,
        )

    def recording(self, call: Up | Down, wanted: Wanted) -> Recording:
        if isinstance(call, Down):
            return Recording()
        return Recording(watched_op="experts") if wanted[1] else Recording(unread=(0,))

    def sort(self, expert_index: Tensor, experts: int) -> Groups:
        index = expert_index.flatten().long()
        group, order = index.where((index >= 0) & (index < experts), experts).sort(stable=True)
        bounds = torch.searchsorted(group, torch.arange(experts + 1, device=group.device), out_int32=True)
        return Groups(order.int().view_as(expert_index), bounds, bounds.new_zeros((len(order), 3)))

    def gather(self, tokens: Tensor, groups: Groups) -> Tensor:
        """Goes from tokens to sorted rows."""
        return tokens.index_select(0, groups.order.flatten().long() // groups.order.shape[1])

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, gather: bool) -> Tensor:
        """Computes ``x @ weight[expert].T + bias[expert]``, and zeros for skipped slots.

        With ``gather`` it goes from tokens to sorted rows, and otherwise from sorted rows to slots.
        """
        rows = self.gather(x, groups) if gather else x
        with torch.autocast(x.device.type, enabled=False):
            products = [
                functional.linear(part, matrix, None if bias is None else bias[expert])
                for expert, (part, matrix) in enumerate(zip(_by_expert(rows, groups), weight, strict=True))
                # Even where every slot is skipped, autograd needs a path to the inputs.
                if len(part) or not expert
            ]
        out = torch.cat([*products, x.new_zeros((len(rows) - sum(map(len, products)), weight.shape[1]))])
        return out if gather else groups.unsorted(out)

    def weight_gradient(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        """Computes ``left.T @ right`` over each expert's sorted rows."""
        pairs = zip(_by_expert(left, groups), _by_expert(right, groups), strict=True)
        with torch.autocast(left.device.type, enabled=False):
            return torch.stack([a.T @ b for a, b in pairs])

    def bias_gradient(self, grad: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
        """Sums each expert's sorted rows, with weights if there are weights."""
        rows = grad if routing_weights is None else grad * _sorted_scales(routing_weights, groups)
        return torch.stack([part.sum(0) for part in _by_expert(rows, groups)]).to(grad.dtype)

    def activate(self, projected: Tensor, activation: Activation) -> Tensor:
        return activation.apply(projected.to(working_dtype(projected.dtype))).to(projected.dtype)

    def activate_backward(
        self,
        projected: Tensor,
        grad_hidden: Tensor,
        routing_weights: Tensor,
        groups: Groups,
        activation: Activation,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Takes the gradient of ``routing weight * activation(projected)``.

        It gives the gradient of ``projected``, that product itself, and the gradient of the routing weights
        in at least fp32.
        """
        source = projected.detach().to(working_dtype(projected.dtype)).requires_grad_()
        with torch.enable_grad():
            hidden = activation.apply(source)
        scales = _sorted_scales(routing_weights, groups).to(source.dtype)
        (grad_projected,) = torch.autograd.grad(hidden, source, scales * grad_hidden)
        grad_routing = groups.unsorted((grad_hidden * hidden).sum(1)).view(routing_weights.shape)
        return grad_projected.to(projected.dtype), (scales * hidden).to(projected.dtype), grad_routing

    def combine(self, rows: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
        """Sums each token's slots, with weights if there are weights."""
        choices = rows.reshape(*groups.order.shape, rows.shape[1]).to(working_dtype(rows.dtype))
        weighted = choices if routing_weights is None else choices * routing_weights[..., None]
        return weighted.sum(1).to(rows.dtype)


def _sorted_scales(routing_weights: Tensor, groups: Groups) -> Tensor:
    return routing_weights.flatten()[groups.order.flatten(), None]


def _by_expert(rows: Tensor, groups: Groups) -> list[Tensor]:
    return [rows[start:end] for start, end in pairwise(groups.bounds.tolist())]

"""The experts' two projections, each a call of its own, so that a caller's activation can run between them.

Of the tensors with a row for each slot, only the up projection's result is saved for the backward pass.
``steps`` is a back end. Its kernels read every tensor but a weight as contiguous.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rocm_accel.ops.experts.activation import IDENTITY, Activation
from rocm_accel.ops.experts.call import is_transposed
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.routing.backend import Wanted


class Up(NamedTuple):
    """From tokens to sorted rows. Its last three tensors make a ``Groups``."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    order: Tensor
    bounds: Tensor
    tiles: Tensor

    def forward(self, steps: Any) -> Tensor:
        groups = Groups(*self[3:])
        return steps.matmul(self.x.contiguous(), self.weight, _contiguous(self.bias), groups, gather=True)

    def backward(self, steps: Any, grad: Tensor, wanted: Wanted) -> tuple[Tensor | None, ...]:
        groups, grad_x, grad_weight = _groups(self[3:]), None, None
        if wanted[0]:
            grad_x = steps.combine(
                steps.matmul(grad, self.weight.mT, None, groups, gather=False), None, groups
            )
        if wanted[1]:
            rows = steps.gather(self.x.contiguous(), groups)
            grad_weight = _weight_gradient(steps, self.weight, grad, rows, groups)
        return grad_x, grad_weight, steps.bias_gradient(grad, None, groups) if wanted[2] else None


class Down(NamedTuple):
    """From sorted rows to tokens, through the activation. Its last three tensors make a ``Groups``."""

    projected: Tensor
    weight: Tensor
    bias: Tensor | None
    routing_weights: Tensor
    order: Tensor
    bounds: Tensor
    tiles: Tensor
    activation: Activation = IDENTITY

    def forward(self, steps: Any) -> Tensor:
        groups, hidden = Groups(*self[4:7]), self.projected.contiguous()
        if self.activation != IDENTITY:
            hidden = steps.activate(hidden, self.activation)
        rows = steps.matmul(hidden, self.weight, _contiguous(self.bias), groups, gather=False)
        return steps.combine(rows, self.routing_weights.contiguous(), groups)

    def backward(self, steps: Any, grad: Tensor, wanted: Wanted) -> tuple[Tensor | None, ...]:
        groups, routing_weights = _groups(self[4:7]), self.routing_weights.contiguous()
        grad_projected, weighted_hidden, grad_routing = steps.activate_backward(
            self.projected.contiguous(),
            steps.matmul(grad, self.weight.mT, None, groups, gather=True),
            routing_weights,
            groups,
            self.activation,
        )
        rows: Any = steps.gather(grad, groups) if wanted[1] or wanted[2] else None
        grad_weight = (
            _weight_gradient(steps, self.weight, rows, weighted_hidden, groups) if wanted[1] else None
        )
        grad_bias = steps.bias_gradient(rows, routing_weights, groups) if wanted[2] else None
        if self.bias is not None and wanted[3]:
            # The routing weight scales the bias too. The extra column is for skipped slots.
            with torch.autocast("cuda" if grad.is_cuda else "cpu", enabled=False):
                by_expert = functional.pad(grad @ self.bias.T, (0, 1))
            grad_routing = grad_routing + by_expert.gather(1, groups.expert_of_each_slot())
        return grad_projected, grad_weight, grad_bias, grad_routing.to(routing_weights.dtype)


def _groups(saved: tuple[Tensor, ...]) -> Groups:
    """Saved-tensor hooks may hand these back with other strides."""
    return Groups._make(map(Tensor.contiguous, saved))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _weight_gradient(steps: Any, weight: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> Tensor:
    """It is laid out like the weight, so that autograd keeps it without a copy."""
    if is_transposed(weight):
        return steps.weight_gradient(x, grad, groups).mT
    return steps.weight_gradient(grad, x, groups)

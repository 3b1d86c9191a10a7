"""Plain PyTorch: a loop over the experts. Its forward steps are differentiable, for second derivatives."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.call import ExpertsKind
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE, working_dtype
from rocm_accel.reporting.reasons import Reason, opt_in
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline


class TorchExperts(ExpertsBackend):
    limits = Limits(UP_TO_DOUBLE)

    def refusals(self, kind: ExpertsKind, baseline: Baseline) -> list[Reason]:
        slower = [] if kind.device.type == "cpu" else [opt_in("no faster than the host on a GPU")]
        return self.limits.broken_by(kind) or slower

    def sort(self, expert_index: Tensor, experts: int) -> Groups:
        index = expert_index.flatten().long()
        group, order = index.where((index >= 0) & (index < experts), experts).sort(stable=True)
        bounds = torch.searchsorted(group, torch.arange(experts + 1, device=group.device), out_int32=True)
        return Groups(order.int().view_as(expert_index), bounds, bounds.new_zeros((len(order), 3)))

    def gather(self, tokens: Tensor, groups: Groups) -> Tensor:
        return tokens.index_select(0, groups.order.flatten().long() // groups.order.shape[1])

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, gather: bool) -> Tensor:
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
        pairs = zip(_by_expert(left, groups), _by_expert(right, groups), strict=True)
        with torch.autocast(left.device.type, enabled=False):
            return torch.stack([a.T @ b for a, b in pairs])

    def bias_gradient(self, grad: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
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
        source = projected.detach().to(working_dtype(projected.dtype)).requires_grad_()
        with torch.enable_grad():
            hidden = activation.apply(source)
        scales = _sorted_scales(routing_weights, groups).to(source.dtype)
        (grad_projected,) = torch.autograd.grad(hidden, source, scales * grad_hidden)
        grad_routing = groups.unsorted((grad_hidden * hidden).sum(1)).view(routing_weights.shape)
        return grad_projected.to(projected.dtype), (scales * hidden).to(projected.dtype), grad_routing

    def combine(self, rows: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
        choices = rows.reshape(*groups.order.shape, rows.shape[1]).to(working_dtype(rows.dtype))
        weighted = choices if routing_weights is None else choices * routing_weights[..., None]
        return weighted.sum(1).to(rows.dtype)


def _sorted_scales(routing_weights: Tensor, groups: Groups) -> Tensor:
    return routing_weights.flatten()[groups.order.flatten(), None]


def _by_expert(rows: Tensor, groups: Groups) -> list[Tensor]:
    return [rows[start:end] for start, end in pairwise(groups.bounds.tolist())]

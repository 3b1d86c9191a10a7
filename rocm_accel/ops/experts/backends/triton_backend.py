"""Our own kernels as a back end."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.tile import Tile
from rocm_accel.libraries.triton_runtime import launch
from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.backends import triton_launch, triton_tiles
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.call import ExpertsCall, ExpertsKind
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason, no_gain, opt_in, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline

#: Slots and programs are counted in 32 bits. Addresses are not.
_MAX_SLOTS = 2**26


class TritonExperts(ExpertsBackend):
    limits = Limits(UP_TO_SINGLE)

    def refusals(self, kind: ExpertsKind, baseline: Baseline) -> list[Reason]:
        slower = [no_gain("it multiplies in full fp32, and the host may use TF32")] if kind.tf32 else []
        if triton_runtime.is_interpreted():
            slower.append(opt_in("Triton's interpreter is slower than PyTorch"))
        return triton_runtime.refusals(kind.device, (kind.dtype,)) or self.limits.broken_by(kind) or slower

    def check_call(self, call: ExpertsCall) -> Reason | None:
        return unsupported("over 2^26 pairs of a token and an expert") if call.size() > _MAX_SLOTS else None

    def tile_choices(self, kind: ExpertsKind, size: int) -> dict[str, list[Tile]]:
        target = triton_runtime.target(kind.device)
        kernels = triton_tiles.product_kernel(size, kind.experts), triton_tiles.WEIGHT_GRADIENT
        return {kernel: triton_tiles.candidates(target, kernel, kind.dtype.itemsize) for kernel in kernels}

    def sort(self, expert_index: Tensor, experts: int) -> Groups:
        groups = Groups.empty(expert_index, experts)
        launch(triton_launch.sort, (expert_index, *groups), self.tiles)
        return groups

    def gather(self, tokens: Tensor, groups: Groups) -> Tensor:
        out = tokens.new_empty(groups.order.numel(), tokens.shape[1])
        launch(triton_launch.gather, (tokens, groups.order, out))
        return out

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, gather: bool) -> Tensor:
        out = x.new_empty(groups.order.numel(), weight.shape[1])
        pointers = x, weight, bias, out, groups.order, groups.tiles
        launch(triton_launch.matmul, pointers, weight.stride(), gather, self.tiles)
        return out

    def weight_gradient(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        out = left.new_empty((groups.experts, left.shape[1], right.shape[1]))
        launch(triton_launch.weight_gradient, (left, right, out, groups.bounds), self.tiles)
        return out

    def bias_gradient(self, grad: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
        out = grad.new_empty((groups.experts, grad.shape[1]))
        launch(triton_launch.bias_gradient, (grad, routing_weights, out, groups.order, groups.bounds))
        return out

    def activate(self, projected: Tensor, activation: Activation) -> Tensor:
        slots, width = projected.shape
        hidden = projected.new_empty(slots, width // 2 if activation.gated else width)
        launch(triton_launch.activate, (projected, hidden), activation)
        return hidden

    def activate_backward(
        self,
        projected: Tensor,
        grad_hidden: Tensor,
        routing_weights: Tensor,
        groups: Groups,
        activation: Activation,
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_routing = torch.empty_like(routing_weights, dtype=torch.float32)
        results = torch.empty_like(projected), torch.empty_like(grad_hidden), grad_routing
        pointers = projected, grad_hidden, routing_weights, groups.order, *results
        launch(triton_launch.activate_backward, pointers, activation)
        return results

    def combine(self, rows: Tensor, routing_weights: Tensor | None, groups: Groups) -> Tensor:
        tokens, top_k = groups.order.shape
        out = rows.new_empty(tokens, rows.shape[1])
        launch(triton_launch.combine, (rows, routing_weights, out), top_k)
        return out

"""A call of the experts, as every back end sees it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rocm_accel.ops.experts.activation import Activation, Function
from rocm_accel.system.devices import allows_tf32


class ExpertsKind(NamedTuple):
    """What decides the route of a call: everything but its number of tokens."""

    device: torch.device
    dtype: torch.dtype
    experts: int
    top_k: int
    width: int
    intermediate: int
    #: The up projection has twice the intermediate size.
    gated: bool
    up_bias: bool
    down_bias: bool
    #: The weights are stored as ``[experts, in, out]``.
    transposed: bool
    #: torch is allowed to compute this call's fp32 products in TF32.
    tf32: bool
    #: It is None for a caller's own function.
    activation: Activation | None


class ExpertsCall(NamedTuple):
    #: ``[tokens, width]``, in the weights' dtype.
    x: Tensor
    #: ``[tokens, top_k]``. An index outside the experts is skipped.
    expert_index: Tensor
    routing_weights: Tensor
    #: ``[experts, out, in]``, with any strides.
    up_weight: Tensor
    down_weight: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    #: The kernels compute an ``Activation``. A function runs as it is, between the projections.
    activation: Activation | Function

    def activate(self, projected: Tensor) -> Tensor:
        activation = self.activation
        return activation.apply(projected) if isinstance(activation, Activation) else activation(projected)

    def kind(self) -> ExpertsKind:
        experts, width, intermediate = self.down_weight.shape
        return ExpertsKind(
            self.x.device,
            self.x.dtype,
            experts,
            self.expert_index.shape[1],
            width,
            intermediate,
            self.up_weight.shape[1] != intermediate,
            self.up_bias is not None,
            self.down_bias is not None,
            is_transposed(self.up_weight),
            allows_tf32(self.x.device, self.x.dtype),
            self.activation if isinstance(self.activation, Activation) else None,
        )

    def size(self) -> int:
        return self.expert_index.numel()

    def why_malformed(self) -> str | None:
        """The kernels trust every shape, so this comes before any of them."""
        x, index, routing_weights, up_weight, down_weight, up_bias, down_bias, _ = self
        if down_weight.ndim != 3 or not down_weight.numel():
            return f"down_weight must be [experts, width, intermediate], not {list(down_weight.shape)}"
        experts, width, intermediate = down_weight.shape
        if x.ndim != 2 or x.shape[1] != width:
            return f"x must be [tokens, {width}] to match down_weight, not {list(x.shape)}"
        if index.ndim != 2 or index.shape[0] != x.shape[0] or index.dtype not in (torch.int32, torch.int64):
            return "expert_index must be an int32 or int64 tensor of shape [tokens, top_k]"
        if routing_weights.shape != index.shape or not routing_weights.is_floating_point():
            return "routing_weights must be a floating-point tensor with expert_index's shape"
        if up_weight.shape not in ((experts, 2 * intermediate, width), (experts, intermediate, width)):
            expected = f"[{experts}, {2 * intermediate} or {intermediate}, {width}]"
            return f"up_weight must be {expected} to match down_weight, not {list(up_weight.shape)}"
        dtype, device = up_weight.dtype, x.device
        if down_weight.dtype != dtype:
            return f"down_weight is {down_weight.dtype}, but up_weight is {dtype}"
        for name, bias, size in (("up_bias", up_bias, up_weight.shape[1]), ("down_bias", down_bias, width)):
            if bias is not None and (bias.shape != (experts, size) or bias.dtype != dtype):
                found = f"{list(bias.shape)} in {bias.dtype}"
                return f"{name} must be [{experts}, {size}] in {dtype}, not {found}"
        others = index, routing_weights, up_weight, down_weight, up_bias, down_bias
        for name, tensor in zip(_ON_THE_DEVICE, others, strict=True):
            if tensor is not None and tensor.device != device:
                return f"{name} is on {tensor.device}, but x is on {device}"
        return None


_ON_THE_DEVICE = ExpertsCall._fields[1:-1]


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) < weight.stride(2)

"""RMSNorm in plain, differentiable PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.norm.call import AnyNormCall
from rocm_accel.ops.shared.precision import working_dtype


def reference_norm(call: AnyNormCall) -> Tensor:
    """Rounds where the form says. For exact results, give it float64 tensors and a form to match."""
    # The compiler of an older torch may not read a named tuple's property, such as a plain call's gate.
    fields: tuple[Any, ...] = call
    x, weight, *gates, form = fields
    dtype, gating = working_dtype(x.dtype, form.out_dtype), form.gating
    x = x.to(dtype)
    if gating is not None and gating.is_first:
        x = x * activate(gates[0].to(dtype), gating.activation)
    if form.groups == 1:
        normed = _normalise(x, form.eps)
    else:
        normed = _normalise(x.unflatten(-1, (form.groups, x.shape[-1] // form.groups)), form.eps).flatten(-2)
    if weight is not None:
        weight = weight.to(dtype)
        normed = normed.to(form.round_to or dtype).to(dtype) * (1 + weight if form.zero_centered else weight)
    if gating is not None and not gating.is_first:
        normed = normed.to(gating.round_to or dtype).to(dtype) * activate(
            gates[0].to(dtype), gating.activation
        )
    return normed.to(form.out_dtype)


def activate(gate: Tensor, activation: str) -> Tensor:
    return torch.nn.functional.silu(gate) if activation == "silu" else torch.sigmoid(gate)


def _normalise(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)

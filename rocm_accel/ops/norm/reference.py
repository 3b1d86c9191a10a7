"""RMSNorm in plain, differentiable PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.norm.call import NormCall
from rocm_accel.ops.shared.precision import working_dtype


def reference_norm(call: NormCall) -> Tensor:
    """Rounds where the form says. For exact results, give it float64 tensors and a form to match."""
    x, weight, form = call
    dtype = working_dtype(x.dtype, form.out_dtype)
    x = x.to(dtype)
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + form.eps)
    if weight is not None:
        weight = weight.to(dtype)
        normed = normed.to(form.round_to or dtype).to(dtype) * (1 + weight if form.zero_centered else weight)
    return normed.to(form.out_dtype)

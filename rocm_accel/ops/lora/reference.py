"""A low-rank adapter in plain, differentiable PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.ops.lora.call import LoraCall, Pending


def reference_low(call: LoraCall) -> Tensor:
    """Gives the input's product with ``a``. With dropout, the call must have its mask."""
    dtype = torch.float64 if call.x.dtype is torch.float64 else call.form.precision
    x = call.x if call.keep is None else call.x.to(call.a.dtype) * call.keep / (1 - call.dropout)
    return F.linear(x.to(dtype), call.a.to(dtype))


def reference_update(call: LoraCall) -> Tensor:
    low = reference_low(call)
    return F.linear(low, call.b.to(low), None if call.bias is None else call.bias.to(low)) * call.scale


def reference_lora(call: LoraCall) -> Pending:
    return call.x, lambda base: (base + reference_update(call.with_mask())).to(base.dtype)

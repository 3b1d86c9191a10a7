"""The causal convolution in plain, differentiable PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.ops.conv.call import ConvCall
from rocm_accel.ops.shared.precision import working_dtype


def reference_conv(call: ConvCall) -> Tensor:
    """It avoids ``conv1d``, which autocast would round, and which knows no documents."""
    x, weight, bias, documents, state, (activation, dilation) = call
    dtype, length, taps = working_dtype(x.dtype, weight.dtype), x.shape[2], weight.shape[1]
    before = (taps - 1) * dilation if state is None else state.shape[2]
    if state is None:
        inputs = F.pad(x.to(dtype), (before, 0))
    else:
        inputs = torch.cat([state.to(dtype), x.to(dtype)], 2)
        state.copy_(inputs[..., 1:])
    total, is_visible = inputs[..., before:] * weight[:, -1:].to(dtype), None
    for back in range(1, taps):
        start = before - back * dilation
        earlier = inputs[..., start : start + length]
        if documents is not None:
            is_same = F.pad(documents, (before, 0))[:, None, start : start + length] == documents[:, None]
            is_visible = is_same if is_visible is None else is_visible & is_same
            # A product with zero would let NaN through.
            earlier = torch.where(is_visible, earlier, 0)
        total = total + earlier * weight[:, -1 - back, None].to(dtype)
    if bias is not None:
        total = total + bias[:, None].to(dtype)
    return (F.silu(total) if activation else total).to(x.dtype)

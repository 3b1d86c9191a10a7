"""What fused attention kernels assume about their inputs, and do not check."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients

#: Kernels read 16 bytes at a time.
_ALIGNMENT = 8


def padded_head_dim(head_dim: int, value_dim: int) -> int:
    return -(-max(head_dim, value_dim) // _ALIGNMENT) * _ALIGNMENT


def conform(tensor: Tensor, channels: int) -> Tensor:
    """Gives aligned rows of ``channels`` adjacent elements. Zero padding changes no score and no output."""
    if tensor.shape[-1] != channels:
        tensor = torch.nn.functional.pad(tensor, (0, channels - tensor.shape[-1]))
    if is_aligned(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def conform_call(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = tensors = call[:3]
    channels = query.shape[-1]
    if channels == value.shape[-1] and not channels % _ALIGNMENT and is_aligned(*tensors):
        return tensors
    channels = padded_head_dim(channels, value.shape[-1])
    return conform(query, channels), conform(key, channels), conform(value, channels)


def conform_with_matching_strides(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    """In AOTriton, values laid out unlike their keys gave wrong results on gfx942 (ROCm/pytorch 3230)."""
    query, key, value = conform_call(call)
    if key.stride() == value.stride():
        return query, key, value
    if (twin := torch.empty_like(key)).stride() != key.stride():
        key = key.contiguous()
        twin = torch.empty_like(key)
    return query, key, twin.copy_(value)


def unpad(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape[-1] == like.shape[-1] else tensor[..., : like.shape[-1]].contiguous()


def unpad_gradients(gradients: AttentionGradients, call: AttentionCall) -> AttentionGradients:
    query, key, value, bias, _ = gradients
    return AttentionGradients(unpad(query, call.query), unpad(key, call.key), unpad(value, call.value), bias)


def is_aligned(*tensors: Tensor) -> bool:
    for tensor in tensors:
        *outer, last = tensor.stride()
        if last != 1 or tensor.data_ptr() % 16 or math.gcd(_ALIGNMENT, *outer) != _ALIGNMENT:
            return False
    return True

"""The dtypes that kernels take, and the one that plain PyTorch computes in."""

from __future__ import annotations

from typing import Any

import torch

from rocm_accel.system import devices

HALVES = (torch.float16, torch.bfloat16)
UP_TO_SINGLE = (*HALVES, torch.float32)
UP_TO_DOUBLE = (*UP_TO_SINGLE, torch.float64)


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Casts as autocast does for a matrix product or for attention. Any tensor but the first may be None."""
    if not devices.is_autocasting(tensors[0].device):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return tuple(x if x is None or x.dtype == torch.float64 else x.to(dtype) for x in tensors)


def working_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32

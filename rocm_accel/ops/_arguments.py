"""Checks shared by the public ops. Each error names its argument."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_floats(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other tensors are on {device}")


def check_index_vector(name: str, value: object, least: int) -> None:
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be an int32 or int64 tensor, not {found}")
    if value.ndim != 1 or value.shape[0] < least:
        raise ValueError(
            f"{name} must be a vector of at least {least} entries, not of shape {tuple(value.shape)}"
        )


def as_integer(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number

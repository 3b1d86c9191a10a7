"""Checks shared by the public ops. Each error names its argument."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_floats(
    name: str, value: object, device: torch.device | None = None, *, may_be_nested: bool = False
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    if not (is_plain or (may_be_nested and value.is_nested)):
        _check_dense(name, value)
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other tensors are on {device}")


def check_index_vector(name: str, value: object, least: int, *, may_be_meta: bool = False) -> None:
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be an int32 or int64 tensor, not {found}")
    _check_dense(name, value)
    if value.is_meta and not may_be_meta:
        raise ValueError(f"{name} is on meta, but its values are needed")
    if value.ndim != 1 or value.shape[0] < least:
        raise ValueError(
            f"{name} must be a vector of at least {least} entries, not of shape {tuple(value.shape)}"
        )


def as_integer(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except (TypeError, RuntimeError):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def as_number(name: str, value: Any) -> float:
    # This comes first, because torch.compile cannot ask a symbolic number for an attribute.
    if isinstance(value, (int, float)):
        return float(value)
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{name} gets no gradient, so it cannot be a tensor that requires one")
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be one real number: {error}") from None


def as_flag(name: str, value: Any) -> bool:
    """It does not go by truth, since the string "false" is true. None counts as False."""
    if value is None or isinstance(value, int):
        return bool(value)
    is_scalar = hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1
    if not is_scalar or isinstance(value, str):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _check_dense(name: str, value: Tensor) -> None:
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {'nested' if value.is_nested else value.layout}")
    if type(value) is not Tensor and hasattr(value, "device_mesh"):
        raise TypeError(f"{name} is a DTensor: pass this rank's shard, {name}.to_local()")

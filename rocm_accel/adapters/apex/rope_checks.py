"""Raising for the calls that Apex's native kernel rejects, and that its AITER path would get wrong."""

from __future__ import annotations

import torch
from torch import Tensor


def check_dense(t: Tensor, **tables: Tensor) -> None:
    _check_axes("t", t, "[s, b, h, d]")
    _check_tables(t, tables)
    for name, table in tables.items():
        if table.shape[0] != t.shape[0]:
            raise _error(f"{name} has {table.shape[0]} positions, but t has {t.shape[0]}")


def check_packed(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> None:
    _check_axes("t", t, "[t, h, d]")
    _check_axes("cu_seqlens", cu_seqlens, "[b + 1]")
    if cu_seqlens.dtype != torch.int32:
        raise _error(f"cu_seqlens must be torch.int32, not {cu_seqlens.dtype}")
    _check_tables(t, {"freqs": freqs})


def check_image(t: Tensor, height: int, width: int, **tables: Tensor) -> None:
    _check_axes("t", t, "[b, img_h * img_w, h, d]")
    if t.shape[1] != height * width:
        raise _error(f"t has {t.shape[1]} tokens, but img_h * img_w is {height * width}")
    half = t.shape[3] // 2
    for name, table in tables.items():
        side = height if name.endswith("_h") else width
        if table.ndim != 4 or table.shape[1] < side or table.shape[2:] != (1, half):
            raise _error(f"{name} must be [1, at least {side}, 1, {half}], not {tuple(table.shape)}")
    _check_dtypes(t, tables)


def _check_tables(t: Tensor, tables: dict[str, Tensor]) -> None:
    for name, table in tables.items():
        if table.ndim != 4 or table.shape[1:3] != (1, 1):
            raise _error(f"{name} must be [s, 1, 1, r], not {tuple(table.shape)}")
        if table.shape[3] > t.shape[-1]:
            raise _error(f"{name} has {table.shape[3]} columns, but t has only {t.shape[-1]} channels")
    if len({table.shape[3] for table in tables.values()}) > 1:
        raise _error(f"{' and '.join(tables)} must have the same number of columns")
    _check_dtypes(t, tables)


def _check_dtypes(t: Tensor, tables: dict[str, Tensor]) -> None:
    for name, table in tables.items():
        allowed = dict.fromkeys((torch.float32,) if name == "freqs" else (torch.float32, t.dtype))
        if table.dtype not in allowed:
            raise _error(f"{name} must be {' or '.join(map(str, allowed))}, not {table.dtype}")
    if len({table.dtype for table in tables.values()}) > 1:
        raise _error(f"{', '.join(tables)} must have the same dtype")


def _check_axes(name: str, tensor: Tensor, axes: str) -> None:
    if tensor.ndim != axes.count(",") + 1:
        raise _error(f"{name} must be {axes}, not {tuple(tensor.shape)}")


def _error(problem: str) -> RuntimeError:
    """The native kernel raises a ``RuntimeError`` too."""
    return RuntimeError(f"Apex's fused RoPE: {problem}")

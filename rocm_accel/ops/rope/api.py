"""``rocm_accel.rope``."""

from __future__ import annotations

from typing import Any, overload

import torch
from torch import Tensor

from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall, RopeForm
from rocm_accel.ops.rope.reference import rotated
from rocm_accel.ops.shared.arguments import (
    as_flag,
    as_integer,
    check_choice,
    check_floats,
    check_index_vector,
)
from rocm_accel.running.runner import PublicRunner

_runner = PublicRunner("rope", RopeCall, rotated)


@overload
def rope(q: Tensor, k: None = None, **options: Any) -> Tensor: ...
@overload
def rope(q: Tensor, k: Tensor, **options: Any) -> tuple[Tensor, Tensor]: ...
def rope(  # type: ignore[misc]
    q: Tensor,
    k: Tensor | None = None,
    *,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    angles: Tensor | None = None,
    layout: str = "bshd",
    interleaved: bool = False,
    rotary_dim: int | None = None,
    offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """Rotary position embedding: ``x * cos + rotate_half(x) * sin``, computed in fp32 or better.

    Args:
        q: The tensor to rotate, with any strides.
        k: A second one for the same launch. It may differ in its number of heads only.
        cos: A table, ``[positions, columns]`` or ``[batch, positions, columns]``, with a column for
            each rotated channel or for each pair.
        sin: Its twin.
        angles: One such table, in radians, in place of ``cos`` and ``sin``.
        layout: ``"bshd"``, ``"sbhd"``, ``"bhsd"`` or ``"thd"`` (tokens, heads, channels).
        interleaved: Pair neighbouring channels, not the two halves.
        rotary_dim: How many leading channels to rotate. Default: all.
        offsets: The first position, for all sequences or as a tensor with one for each.
        cu_seqlens: With ``"thd"``, the bounds of packed sequences, in which positions restart.
        cp_size: The number of context-parallel ranks. ``cu_seqlens`` holds the bounds before the split.
        cp_rank: This rank. Of ``2 * cp_size`` chunks it holds that one and its mirror image from the end.

    Returns:
        The rotated ``q``, or ``(q, k)``: new tensors of the input's dtype.
    """
    _check_tensors(q, k, layout)
    first_table, second_table = _check_tables(cos, sin, angles, q.device)
    name = "cos" if angles is None else "angles"
    batch_axis, length_axis, _ = LAYOUT_AXES[layout]
    batch, length = 1 if batch_axis is None else q.shape[batch_axis], q.shape[length_axis]

    width = q.shape[-1] if rotary_dim is None else as_integer("rotary_dim", rotary_dim, 2)
    if width % 2 or not 0 < width <= q.shape[-1]:
        raise ValueError(f"rotary_dim must be even and at most the head size {q.shape[-1]}, not {width}")
    if first_table.shape[-1] not in (width, width // 2):
        raise ValueError(
            f"{name} has {first_table.shape[-1]} columns, but rotating {width} channels takes {width} or "
            f"{width // 2}; set rotary_dim to rotate part of each head"
        )
    if first_table.ndim == 3 and first_table.shape[0] not in (1, batch):
        raise ValueError(f"{name} has tables for {first_table.shape[0]} rows, but the batch has {batch}")
    cp_size, cp_rank = as_integer("cp_size", cp_size, 1), as_integer("cp_rank", cp_rank, 0)
    if cp_rank >= cp_size:
        raise ValueError(f"cp_rank must be below cp_size={cp_size}, not {cp_rank}")

    sequences = batch
    if cu_seqlens is not None:
        if layout != "thd":
            raise ValueError(f"cu_seqlens needs layout='thd', not {layout!r}")
        check_index_vector("cu_seqlens", cu_seqlens, 2, may_be_meta=q.is_meta)
        cu_seqlens, sequences = cu_seqlens.to(q.device).contiguous(), cu_seqlens.shape[0] - 1
    elif cp_size > 1 and length % 2:
        raise ValueError(f"cp_size={cp_size} needs an even sequence length, not {length}")

    start, starts = 0, None
    if isinstance(offsets, Tensor):
        check_index_vector("offsets", offsets, 0, may_be_meta=q.is_meta)
        if offsets.shape[0] != sequences:
            raise ValueError(f"offsets has {offsets.shape[0]} entries for {sequences} sequences")
        starts = offsets.to(q.device).contiguous()
    else:
        start = as_integer("offsets", offsets, 0)
    needed = start + (length * cp_size if cu_seqlens is None else min(length, 1))
    if first_table.shape[-2] < needed:
        raise ValueError(f"{name} has {first_table.shape[-2]} positions, but {needed} are needed")
    if start:
        first_table = first_table[..., start:, :]
        second_table = None if second_table is None else second_table[..., start:, :]

    interleaved = as_flag("interleaved", interleaved)
    per_pair = first_table.shape[-1] != width
    form = RopeForm(layout, width, interleaved, interleaved, per_pair, cp_size=cp_size, cp_rank=cp_rank)
    results = _runner.result(q, k, first_table, second_table, cu_seqlens, starts, form, q.dtype)
    return results[0] if k is None else (results[0], results[1])


def _check_tensors(q: Tensor, k: Tensor | None, layout: str) -> None:
    check_choice("layout", layout, LAYOUT_AXES)
    check_floats("q", q)
    if q.ndim != len(layout):
        raise ValueError(f"q has shape {tuple(q.shape)}, but layout={layout!r} has {len(layout)} axes")
    if k is None:
        return
    check_floats("k", k, q.device)
    if k.dtype != q.dtype:
        raise TypeError(f"k is {k.dtype}, but q is {q.dtype}")
    heads = layout.index("h")
    if k.shape[:heads] != q.shape[:heads] or k.shape[heads + 1 :] != q.shape[heads + 1 :]:
        raise ValueError(f"k {tuple(k.shape)} may differ from q {tuple(q.shape)} only in its number of heads")


def _check_tables(
    cos: Tensor | None, sin: Tensor | None, angles: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    if angles is not None and cos is None and sin is None:
        name, table = "angles", angles
    elif angles is None and cos is not None and sin is not None:
        name, table = "cos", cos
    else:
        raise TypeError("give either both cos and sin, or angles")
    check_floats(name, table, device)
    if table.ndim not in (2, 3):
        raise ValueError(
            f"{name} must be [positions, columns] or [batch, positions, columns], not {tuple(table.shape)}"
        )
    if sin is not None:
        check_floats("sin", sin, device)
        if sin.shape != table.shape or sin.dtype != table.dtype:
            raise ValueError(
                f"sin is {sin.dtype} {tuple(sin.shape)}, but cos is {table.dtype} {tuple(table.shape)}"
            )
    return table, sin

"""From the public op's tensors of sequence bounds to a schedule, or to plain PyTorch."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import AttentionCall, Segments, Window
from rocm_accel.ops.attention.pieces import aligned_span
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.attention.schedules import (
    Schedule,
    cached,
    dense_schedule,
    sequences_schedule,
)
from rocm_accel.ops.shared.arguments import check_index_vector
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.system import devices

#: The bounds of the queries come first, and then those of the keys.
Bounds = tuple[tuple[int, ...], tuple[int, ...]]


def read_bounds(name: str, bounds: Tensor, tokens: int) -> tuple[int, ...]:
    """They are checked on the CPU, since the kernels would follow a wrong bound out of their tensors."""
    check_index_vector(name, bounds, 2)
    # They are read every time, since a collective can refill a tensor without changing its version.
    return _checked(name, tuple(bounds.tolist()), tokens)


def _checked(name: str, values: tuple[int, ...], tokens: int) -> tuple[int, ...]:
    if values[0] != 0 or values[-1] != tokens:
        raise ValueError(
            f"{name} must run from 0 to the {tokens} tokens, not from {values[0]} to {values[-1]}"
        )
    for start, stop in pairwise(values):
        if stop < start:
            raise ValueError(f"{name} must not decrease, but goes from {start} to {stop}")
    return values


def read_both(
    whole: AttentionCall, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None
) -> Bounds | None:
    if cu_seqlens_q is None:
        return None
    if devices.is_capturing(whole.query.device):
        raise RuntimeError("cu_seqlens_q is read on the CPU, so a captured graph would keep today's lengths")
    queries = read_bounds("cu_seqlens_q", cu_seqlens_q, len(whole.query))
    if cu_seqlens_k is None or cu_seqlens_k is cu_seqlens_q:
        keys = _checked("cu_seqlens_k", queries, len(whole.key))
    else:
        keys = read_bounds("cu_seqlens_k", cu_seqlens_k, len(whole.key))
    if len(queries) != len(keys):
        raise ValueError(f"cu_seqlens_q bounds {len(queries) - 1} sequences, cu_seqlens_k {len(keys) - 1}")
    return queries, keys


def schedule_for(whole: AttentionCall, bounds: Bounds | None, top_left: bool) -> Schedule:
    device = whole.query.device
    if bounds is None:
        span = aligned_span(range(whole.query.shape[1]), range(whole.key.shape[1]), top_left)
        return dense_schedule(span, whole.window)
    return cached(_bounds_schedule, device, bounds, whole.window, top_left)


def unfused(
    whole: AttentionCall, sinks: Tensor | None, bounds: Bounds | None, top_left: bool, soft_cap: float = 0.0
) -> Tensor:
    query = whole.query
    if bounds is not None:
        query_lengths, key_lengths = ([stop - start for start, stop in pairwise(b)] for b in bounds)
        whole = whole._replace(segments=Segments.of(query_lengths, key_lengths, query.device))
    dtype = working_dtype(query.dtype)
    out, _ = reference_attention(whole, sinks, top_left=top_left, dtype=dtype, soft_cap=soft_cap)
    return out.to(query.dtype)


def _bounds_schedule(bounds: Bounds, window: Window, top_left: bool, device: torch.device) -> Schedule:
    queries, keys = ([range(*pair) for pair in pairwise(side)] for side in bounds)
    return sequences_schedule(queries, keys, window, top_left, device)

"""Sequences that are given by tensors of their bounds, as a masking or in plain PyTorch."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends import triton_launch
from rocm_accel.ops.attention.call import AttentionCall, Segments, Uncut, Window
from rocm_accel.ops.attention.masking import Masking, dense_masking, uncut_schedule
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.attention.schedules import Schedule, cached, sequences_schedule
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.ops.shared.arguments import check_index_vector
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.system import devices

#: The bounds of the queries come first, and then those of the keys.
Bounds = tuple[tuple[int, ...], tuple[int, ...]]
_CAPTURED = (
    "only the triton back end leaves cu_seqlens_q on the GPU, and it has not taken this call. The others "
    "read it on the CPU, so a captured graph would keep today's lengths. Run the call once before capturing."
)


class Sequences(Masking):
    """It is made anew for each call, since a collective can refill a tensor without changing its version."""

    def __init__(self, whole: AttentionCall, queries: Tensor, keys: Tensor | None, top_left: bool) -> None:
        keys = queries if keys is None else keys
        check_index_vector("cu_seqlens_q", queries, 2)
        check_index_vector("cu_seqlens_k", keys, 2)
        if len(queries) != len(keys):
            raise ValueError(
                f"cu_seqlens_q bounds {len(queries) - 1} sequences, cu_seqlens_k {len(keys) - 1}"
            )
        self._given, self._tokens, self._device = (
            (queries, keys),
            (len(whole.query), len(whole.key)),
            whole.query.device,
        )
        self._window, self._top_left = whole.window, top_left
        self._bounds: Bounds | None = None
        self._ranges: Tensor | None = None
        if queries.is_cpu and keys.is_cpu:
            self.bounds()

    def uncut(self) -> Schedule | None:
        queries, keys = self._given
        if not queries.device == keys.device == self._device and self.cut().is_one_launch(self._tokens[0]):
            return None
        return uncut_schedule(*self._tokens, self._window, Uncut(sequences=len(queries) - 1))

    def cut(self) -> Schedule:
        return cached(_bounds_schedule, self._device, self.bounds(), self._window, self._top_left)

    @unseen
    def ranges(self) -> Tensor:
        if self._ranges is None:
            bounds = [x.to(self._device, torch.int32).contiguous() for x in self._given]
            self._ranges = triton_launch.ranges_of(
                (*bounds, *bounds), *self._tokens, self._window, self._top_left, "dense"
            )
        return self._ranges

    @unseen
    def bounds(self) -> Bounds:
        """They are checked, since other kernels than ours would follow a wrong bound out of their tensors."""
        if self._bounds is None:
            if devices.is_capturing(self._device):
                raise RuntimeError(_CAPTURED)
            (queries, keys), values = self._given, self._given[0].tolist()
            self._bounds = (
                _checked("cu_seqlens_q", values, self._tokens[0]),
                _checked("cu_seqlens_k", values if keys is queries else keys.tolist(), self._tokens[1]),
            )
        return self._bounds


def masking_of(
    whole: AttentionCall, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, top_left: bool
) -> Masking:
    if cu_seqlens_q is None:
        queries, keys = whole.query.shape[1], whole.key.shape[1]
        return dense_masking(queries, keys, 0 if top_left else keys - queries, whole.window)
    return Sequences(whole, cu_seqlens_q, cu_seqlens_k, top_left)


def unfused(whole: AttentionCall, sinks: Tensor | None, masking: Masking | None, top_left: bool) -> Tensor:
    query = whole.query
    if isinstance(masking, Sequences):
        query_lengths, key_lengths = ([stop - start for start, stop in pairwise(b)] for b in masking.bounds())
        whole = whole._replace(segments=Segments.of(query_lengths, key_lengths, query.device))
    out, _ = reference_attention(whole, sinks, top_left=top_left, dtype=working_dtype(query.dtype))
    return out.to(query.dtype)


def _checked(name: str, values: list[int], tokens: int) -> tuple[int, ...]:
    if values[0] != 0 or values[-1] != tokens:
        raise ValueError(
            f"{name} must run from 0 to the {tokens} tokens, not from {values[0]} to {values[-1]}"
        )
    for start, stop in pairwise(values):
        if stop < start:
            raise ValueError(f"{name} must not decrease, but goes from {start} to {stop}")
    return tuple(values)


def _bounds_schedule(bounds: Bounds, window: Window, top_left: bool, device: torch.device) -> Schedule:
    queries, keys = ([range(*pair) for pair in pairwise(side)] for side in bounds)
    return sequences_schedule(queries, keys, window, top_left, device)

"""What a back end declares that it can do. The same data generates the conformance tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from rocm_accel.ops.attention.call import AttentionKind
from rocm_accel.ops.rope.call import RopeKind

HALVES = (torch.float16, torch.bfloat16)
UP_TO_SINGLE = (*HALVES, torch.float32)
UP_TO_DOUBLE = (*UP_TO_SINGLE, torch.float64)

ROPE_FEATURES: dict[str, Callable[[RopeKind], bool]] = {
    "start offsets": lambda kind: kind.offsets,
    "context parallelism": lambda kind: kind.form.cp_size > 1,
    "packed sequences with cos and sin": lambda kind: kind.packed and not kind.angles,
    "interleaved pairs written as halves": lambda kind: kind.form.interleaved != kind.form.interleaved_out,
    "reversed rotation": lambda kind: kind.form.reverse,
    "a result of another dtype": lambda kind: kind.out_dtype != kind.dtype,
    "two-dimensional positions": lambda kind: kind.form.image_width > 0,
    "a head size that is no power of two": lambda kind: kind.head_dim.bit_count() != 1,
    "rotating other than all or half of a head": lambda kind: (
        kind.head_dim not in (kind.form.width, 2 * kind.form.width)
    ),
}
ATTENTION_FEATURES: dict[str, Callable[[AttentionKind], bool]] = {
    "packed sequences": lambda kind: kind.pattern.packed,
    "windows that are not causal": lambda kind: kind.pattern.mask == "band",
    "a bias": lambda kind: kind.bias,
    "dropout": lambda kind: kind.dropout,
}


class RopeLimits(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    #: Keys of ``ROPE_FEATURES``.
    lacks: tuple[str, ...] = ()

    def broken_by(self, kind: RopeKind) -> list[str]:
        dtypes = dict.fromkeys((kind.dtype, kind.out_dtype, kind.table_dtype))
        broken = [str(dtype) for dtype in dtypes if dtype not in self.dtypes]
        broken += [feature for feature in self.lacks if ROPE_FEATURES[feature](kind)]
        return [f"does not take {what}" for what in broken]


class AttentionLimits(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    max_head_dim: int | None = None
    #: Keys of ``ATTENTION_FEATURES``.
    lacks: tuple[str, ...] = ()

    def broken_by(self, kind: AttentionKind) -> list[str]:
        broken = [] if kind.dtype in self.dtypes else [str(kind.dtype)]
        head_dim = max(kind.head_dim, kind.value_dim)
        if self.max_head_dim is not None and head_dim > self.max_head_dim:
            broken.append(f"heads of {head_dim} (at most {self.max_head_dim})")
        broken += [feature for feature in self.lacks if ATTENTION_FEATURES[feature](kind)]
        return [f"does not take {what}" for what in broken]

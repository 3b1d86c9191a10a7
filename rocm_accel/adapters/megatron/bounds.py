"""Whether a kernel that reads ``cu_seqlens`` itself finds the positions that Megatron would.

Megatron waits for the device in every call, and raises if the bounds do not fit. To keep those errors we
read them too, but only once for each tensor, which all the layers of a batch share. Kernels never get what
was read, so a replayed graph follows new bounds.
"""

from __future__ import annotations

import math
import weakref
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rocm_accel.running.edit_watch import is_edited, watch
from rocm_accel.system import devices
from rocm_accel.system.bounded_cache import BoundedCache


class _Summary(NamedTuple):
    first: int
    last: int
    shortest: int
    longest: int
    common_divisor: int


#: A pipeline has many batches in flight. The keys are the tensors' ids.
_summaries = BoundedCache()


def fit(bounds: Tensor, t: Tensor, positions: int, cp_size: int) -> bool:
    """Whether the sequences cover the tensor, lie within the table, and split evenly over the ranks."""
    if bounds.ndim != 1 or len(bounds) < 2 or bounds.dtype not in (torch.int32, torch.int64):
        return False
    if bounds.device != t.device or (summary := _summary_of(bounds)) is None:
        return False
    return (
        (summary.first, summary.last) == (0, len(t) * cp_size)
        and 0 <= summary.shortest <= summary.longest <= positions
        and (cp_size == 1 or summary.common_divisor % (2 * cp_size) == 0)
    )


def _summary_of(bounds: Tensor) -> _Summary | None:
    if known := _summaries.get(id(bounds)):
        tensor, edits, summary = known
        if tensor() is bounds and not is_edited(*edits):
            return summary
    if devices.is_capturing(bounds.device):
        return None
    values = bounds.tolist()
    lengths = [stop - start for start, stop in pairwise(values)]
    summary = _Summary(values[0], values[-1], min(lengths), max(lengths), math.gcd(*lengths))
    # A tensor from inference mode does not count its edits.
    if not bounds.is_inference():
        _summaries.keep(id(bounds), (weakref.ref(bounds), watch(bounds), summary))
    return summary

"""A mask as a few small tensors, from which its dense form, its ranges or a schedule is made."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rocm_accel.ops.attention import ranges
from rocm_accel.ops.attention.call import Uncut, Window
from rocm_accel.ops.attention.masking import Masking, uncut_schedule
from rocm_accel.ops.attention.pieces import Span
from rocm_accel.ops.attention.readback import Readback, Values
from rocm_accel.ops.attention.schedules import Schedule, dense_schedule, padded_schedule, sequences_schedule
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.system import devices

UNREADABLE = "only the triton back end follows a mask's lengths during graph capture"


def _only_ours(what: str) -> str:
    return f"only the triton back end takes {what}, and only in fp16 and bf16"


class Mask(NamedTuple):
    window: Window
    #: [queries]: where each query stands among the keys. They never decrease.
    positions: Tensor
    #: [batch, keys]: which keys are not padding.
    keep: Tensor | None = None
    #: [batch, keys]: each key's document, which is also that of the query at its position.
    documents: Tensor | None = None
    #: [2, batch, queries]: the first and end key of a block around each query, which it sees beside its
    #: window, as in an image. Neither decreases along a row.
    blocks: Tensor | None = None

    def visible(self, keys: int) -> Tensor:
        """Gives [1 or batch, 1, queries, keys] booleans."""
        seen = self.window.visible(self.positions, keys)[None]
        if self.blocks is not None:
            key = torch.arange(keys, device=seen.device)
            seen = seen | ((key >= self.blocks[0, ..., None]) & (key < self.blocks[1, ..., None]))
        if self.keep is not None:
            seen = seen & self.keep[:, None]
        if self.documents is not None:
            seen = seen & (self.documents[:, self.positions, None] == self.documents[:, None])
        return seen[:, None]

    def ranges(self, keys: int) -> Tensor:
        first, end = self.window.bounds(self.positions[None].long(), keys)
        if self.blocks is not None:
            first, end = first.minimum(self.blocks[0]), end.maximum(self.blocks[1])
        return ranges.table(first, end, self.keep, self.documents, self.positions, keys)


class TensorMasking(Masking):
    """It keeps what it has worked out, for all the layers that share its mask."""

    def __init__(
        self, mask: Mask, keys: int, readback: Readback | None = None, schedule: Schedule | None = None
    ) -> None:
        """A caller that knows the lengths gives their ``schedule``, so that nobody waits for them."""
        self._mask, self._keys, self._readback = mask, keys, readback
        self._cut: Schedule | str | None = schedule
        self._ranges: Tensor | None = None
        self._blind_ranges: Tensor | None = None
        self._uncut: Schedule | None = None
        if schedule is None or not schedule.is_one_launch(len(mask.positions)):
            self._uncut = uncut_schedule(len(mask.positions), keys, mask.window, Uncut())

    def uncut(self) -> Schedule | None:
        return self._uncut

    @unseen
    def cut(self) -> Schedule | str:
        window, positions, keep, documents, blocks = self._mask
        if blocks is not None:
            return _only_ours("blocks whose tokens all see each other, as in an image")
        if self._cut is None:
            if devices.is_capturing(positions.device):
                return UNREADABLE
            values = (self._readback or Readback(positions, keep, documents)).values()
            self._cut = schedule_of(values, self._keys, window, positions.device)
        return self._cut

    @unseen
    def ranges(self) -> Tensor:
        if self._ranges is None:
            self._ranges = self._mask.ranges(self._keys)
        return self._ranges

    @unseen
    def ranges_of_blind_queries(self) -> Tensor:
        if self._blind_ranges is None:
            self._blind_ranges = ranges.of_blind_queries(self.ranges(), len(self._mask.positions))
        return self._blind_ranges


def schedule_of(on_cpu: Values, keys: int, window: Window, device: torch.device) -> Schedule | str:
    """Gives the schedule for the values of ``positions``, ``keep`` and ``documents``, or says why not."""
    positions, keep, documents = on_cpu
    assert positions is not None
    queries, first = len(positions), int(positions[0])
    if (np.diff(positions) != 1).any():
        return _only_ours("queries whose positions are not consecutive")
    if documents is not None and (steps := np.diff(documents)).any():
        if (steps < 0).any():
            return _only_ours("packed documents that are out of order")
        if queries != keys or (keep is not None and not keep.all()):
            return _only_ours("chunks or documents together with padding or a cache")
        starts = np.flatnonzero(np.insert(steps, 0, 1, axis=1))
        tokens = [range(*pair) for pair in pairwise([*starts.tolist(), documents.size])]
        return sequences_schedule(tokens, tokens, window, True, device)
    if keep is not None:
        schedule = padded_schedule(keep.astype(bool), queries, first, window, device)
        return _only_ours("padding with holes") if schedule is None else schedule
    return dense_schedule(Span(range(queries), range(keys), first), window)

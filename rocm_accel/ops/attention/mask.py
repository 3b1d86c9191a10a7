"""A mask as a few small tensors, from which either its dense form or a schedule is made."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rocm_accel.ops.attention.call import Window
from rocm_accel.ops.attention.pieces import Span
from rocm_accel.ops.attention.readback import Values
from rocm_accel.ops.attention.schedules import (
    Schedule,
    chunks_schedule,
    dense_schedule,
    padded_schedule,
    sequences_schedule,
)

UNREADABLE = "the mask's lengths cannot be read during graph capture"


class Mask(NamedTuple):
    window: Window
    #: [queries]: where each query stands among the keys.
    positions: Tensor
    #: [batch, keys]: which keys are not padding.
    keep: Tensor | None = None
    #: [batch, keys]: each key's document, which is also that of the query at its position.
    documents: Tensor | None = None

    def visible(self, keys: int) -> Tensor:
        """Gives [1 or batch, 1, queries, keys] booleans."""
        seen = self.window.visible(self.positions, keys)[None]
        if self.keep is not None:
            seen = seen & self.keep[:, None]
        if self.documents is not None:
            seen = seen & (self.documents[:, self.positions, None] == self.documents[:, None])
        return seen[:, None]

    def schedule(self, keys: int, on_cpu: Values) -> Schedule | str:
        return schedule_of(on_cpu, keys, self.window, self.positions.device)


def schedule_of(on_cpu: Values, keys: int, window: Window, device: torch.device) -> Schedule | str:
    """Gives the schedule for the values of a mask's three tensors, or says why there is none."""
    positions, keep, documents = on_cpu
    assert positions is not None
    queries, first = len(positions), int(positions[0])
    if (np.diff(positions) != 1).any():
        return "the queries' positions are not consecutive"
    if documents is not None and (steps := np.diff(documents)).any():
        if (steps < 0).any():
            return "packed documents are out of order"
        if keep is not None or queries != keys:
            return chunks_schedule(documents, keep, queries, first, window, device)
        starts = np.flatnonzero(np.insert(steps, 0, 1, axis=1))
        tokens = [range(*pair) for pair in pairwise([*starts.tolist(), documents.size])]
        return sequences_schedule(tokens, tokens, window, True, device)
    if keep is not None:
        return padded_schedule(keep.astype(bool), queries, first, window, device)
    return dense_schedule(Span(range(queries), range(keys), first), window)

"""Noticing that a head's weight has changed, without a copy of it."""

from __future__ import annotations

import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint:
    """A version counter would miss edits through ``.data``, which is how most code makes them."""

    def __init__(self, weight: Tensor) -> None:
        self._taken = _summary(weight)

    def matches(self, weight: Tensor) -> bool:
        """It waits for the device."""
        return bool(weight.untyped_storage().nbytes()) and torch.equal(self._taken, _summary(weight))


def _summary(weight: Tensor) -> Tensor:
    """Sums of bits are exact in any order. They wrap around, so a column of values shows a scaling."""
    bits = weight.detach().view(_INTEGERS[weight.itemsize])
    return torch.cat((bits.sum(-1, dtype=bits.dtype), bits[:, 0], bits[len(bits) // 2]))

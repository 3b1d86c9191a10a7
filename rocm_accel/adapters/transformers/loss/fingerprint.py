"""Noticing that a head's weight has changed, without a copy of it."""

from __future__ import annotations

import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint_of(weight: Tensor) -> Tensor:
    """A version counter would miss edits through ``.data``, which is how most code makes them."""
    bits = weight.detach().view(_INTEGERS[weight.itemsize])
    # Sums of bits are exact in any order. They wrap around, so a row and a column of values show a scaling.
    return torch.cat((bits.sum(-1, dtype=bits.dtype), bits[:, 0], bits[len(bits) // 2]))


def has_changed(weight: Tensor, fingerprint: Tensor) -> bool:
    """Compare the weight with its fingerprint, which waits for the device."""
    return not weight.untyped_storage().nbytes() or not torch.equal(fingerprint, fingerprint_of(weight))

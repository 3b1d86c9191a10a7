"""Reading a vector of integers from the device, once for all the layers that share it."""

from __future__ import annotations

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_read: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def read(vector: Tensor) -> tuple[int, ...]:
    if vector.is_cpu or vector.is_inference():
        # The first are free to read. The second have no version by which to notice an edit.
        return tuple(vector.tolist())
    version, values = _read.get(vector, (None, ()))
    if version != vector._version:
        values = tuple(vector.tolist())
        _read[vector] = vector._version, values
    return values

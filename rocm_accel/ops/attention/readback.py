"""Bringing small tensors to the host, with one wait for all that a forward pass has asked for so far."""

from __future__ import annotations

import threading
import weakref
from itertools import accumulate, pairwise
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rocm_accel.system import devices

Values = list[NDArray[Any] | None]
_local = threading.local()


class Readback:
    """The tensors must lie on one device, and not change until they have been read."""

    def __init__(self, *tensors: Tensor | None) -> None:
        self._tensors = tensors
        self._values: Values | None = None
        self.device = next(tensor.device for tensor in tensors if tensor is not None)
        # What another stream or thread has asked for may not have been computed yet.
        self._place = self.device, devices.current_stream(self.device)
        if not devices.is_capturing(self.device):
            _waiting().add(self)

    def values(self) -> Values:
        if self._values is None:
            place = self.device, devices.current_stream(self.device)
            _read([self, *(other for other in _waiting() if other is not self and other._place == place)])
        assert self._values is not None
        return self._values


def _waiting() -> weakref.WeakSet[Readback]:
    return vars(_local).setdefault("waiting", weakref.WeakSet())


def _read(requests: list[Readback]) -> None:
    present = [tensor.flatten() for request in requests for tensor in request._tensors if tensor is not None]
    joined = (present[0] if len(present) == 1 else torch.cat(present)).cpu().numpy()
    ends = [*accumulate(tensor.numel() for tensor in present)]
    pieces = (joined[start:end] for start, end in pairwise([0, *ends]))
    for request in requests:
        request._values = [None if x is None else next(pieces).reshape(x.shape) for x in request._tensors]
        _waiting().discard(request)

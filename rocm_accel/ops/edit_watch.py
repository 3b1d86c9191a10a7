"""Noticing that a tensor has been edited in place, without keeping its memory alive."""

from __future__ import annotations

from torch import Tensor

from rocm_accel import torch_internals


class EditWatch:
    """For a backward that needs its op's output. Saved as ``.data``, that escapes autograd's own check."""

    def __init__(self, tensor: Tensor) -> None:
        # A detached tensor shares the count of edits, and keeps it when it is given other memory.
        self._counter = tensor.detach()
        self._counter.data = tensor.new_empty(0)
        self._edits = torch_internals.version_of(self._counter)

    def any(self) -> bool:
        return bool(torch_internals.version_of(self._counter) != self._edits)

"""Warning about packed batches whose documents can see each other."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from ... import _device
from ._lazy_mask import LazyMask

_MESSAGE = (
    "rocm_accel: this batch looks packed (its positions restart), but the mask that transformers built lets "
    "its documents attend to each other, with or without rocm_accel. transformers separates them only when "
    "it is given position_ids, no attention_mask, and use_cache=False."
)


class LeakCheck:
    def __init__(self) -> None:
        self._warned = False
        self._last_seen: weakref.ref[Tensor] | None = None

    def __call__(self, query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> None:
        batch, _, length, _ = query.shape
        if self._warned or length < 3 or key.shape[2] != length:
            return
        positions = options.get("position_ids")
        if type(positions) is not Tensor or positions.shape not in ((1, length), (batch, length)):
            return
        # Every layer is given the same tensor, and reading it waits for the device.
        if (self._last_seen and self._last_seen() is positions) or _device.is_capturing(query.device):
            return
        self._last_seen = weakref.ref(positions)
        sees_previous = _sees_previous(mask, length)
        if sees_previous is False:
            return
        # A 0 followed by a 1, because padding is often numbered with zeros.
        restarts = (positions[:, :-2] > 0) & (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)
        if (restarts.to(query.device) & sees_previous).any():
            self._warned = True
            warnings.warn(_MESSAGE, RuntimeWarning, stacklevel=2)


def _sees_previous(mask: Tensor | None, length: int) -> Tensor | bool:
    """For each token but the first and the last, whether the mask shows it the one before."""
    if mask is None:
        return True
    if isinstance(mask, LazyMask):
        if mask.documents is not None or mask.is_edited() or mask.shape[2:] != (length, length):
            return False
        return True if mask.keep is None else mask.keep[:, :-2]
    if type(mask) is not Tensor or mask.shape[2:] != (length, length):
        return False
    previous = mask[:, 0].diagonal(-1, -2, -1)[:, :-1]
    return previous if mask.dtype == torch.bool else previous == 0

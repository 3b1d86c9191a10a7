"""The sizes from which dropping a mask pays on a GPU. docs/performance.md says how they were measured."""

from __future__ import annotations

import torch

from rocm_accel.adapters.transformers import HOST
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

_TOO_SMALL = "the call is too small to gain from dropping its mask"
_GPUS = ("rocm", "cuda")
_LEAST_KEYS = 256
#: A back end that waits for the lengths needs this many keys, and this many entries in the mask.
_LEAST_KEYS_TO_WAIT, _LEAST_ENTRIES_TO_WAIT = 1024, 2**25


def why_no_gain(batch: int, queries: int, keys: int, device: torch.device, waits: bool = False) -> str | None:
    """Says why SDPA keeps a masked call. A named back end or a plan overrides the sizes."""
    if not is_small(batch, queries, keys, device, waits) or "attention" in router.settings().named:
        return None
    is_planned = router.is_planned(HOST, "attention", device, Baseline.MASKED, batch * queries * keys)
    return None if is_planned else _TOO_SMALL


def is_small(batch: int, queries: int, keys: int, device: torch.device, waits: bool = False) -> bool:
    if devices.platform(device) not in _GPUS or devices.replay.is_prepared:
        return False
    if waits:
        return keys < _LEAST_KEYS_TO_WAIT or batch * queries * keys < _LEAST_ENTRIES_TO_WAIT
    return keys < _LEAST_KEYS

"""The sizes from which dropping a mask pays on a GPU. docs/performance.md says how they were measured."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rocm_accel.adapters.transformers import HOST
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

_TOO_SMALL = "the call is too small to gain from dropping its mask"


class _Least(NamedTuple):
    keys: int
    #: This counts batch x queries x keys. Below it a model is bound by launches, of which we make more.
    mask_entries: int


#: The keys are the platform, and whether tokens have to be gathered. NVIDIA's baseline is the faster cuDNN.
_BREAK_EVEN = {
    "rocm": {False: _Least(512, 2**24), True: _Least(1024, 2**25)},
    "cuda": {False: _Least(1024, 2**24), True: _Least(3072, 2**26)},
}


def why_no_gain(
    batch: int, queries: int, keys: int, device: torch.device, padded: bool, eager: bool
) -> str | None:
    if devices.platform(device) not in _BREAK_EVEN or "attention" in router.settings().named:
        return None
    if queries == 1:
        return "with one query there is no work for a mask to hide"
    if eager or not is_small(batch, queries, keys, device, padded):
        return None
    return (
        None
        if router.is_planned(HOST, "attention", device, Baseline.MASKED, batch * queries * keys)
        else _TOO_SMALL
    )


def is_small(batch: int, queries: int, keys: int, device: torch.device, padded: bool) -> bool:
    if (platform := devices.platform(device)) not in _BREAK_EVEN:
        return False
    least = _BREAK_EVEN[platform][padded]
    return keys < least.keys or batch * queries * keys < least.mask_entries

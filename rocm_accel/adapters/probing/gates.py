"""Whether the gate between an expert's projections is one that our kernels compute."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from rocm_accel.adapters.probing.gated_mlps import SCALES
from rocm_accel.adapters.probing.observation import Observation, Values
from rocm_accel.ops.experts.activation import FUNCTIONS, Activation, Function

#: This is past any clamp, and exact in fp32, in which some gates compute.
_HUGE = 2.0**20
#: This is below any clamp.
_SMALL = 0.25
_VALUES_AT_EACH_SCALE = 512
#: This shrinks the values to where a small threshold shows.
_TINY = 2.0**-30


def recognise(own: Function, gated: bool, like: Tensor, width: int) -> Activation | Literal[False]:
    """Probes rows of this width, in ``like``'s dtype and device. Another pure function gives False."""
    x = Values(like.device).rows(2, width, SCALES * math.ceil(_VALUES_AT_EACH_SCALE / max(width, 1)))
    # The gate gets copies, since it may work in place.
    hosts = [Observation(lambda x: own(x.clone()), rows) for rows in (x, x * _TINY, x.to(like.dtype))]
    for candidate in _candidates(own, gated, x[:1]):
        if all(host.is_matched_by(candidate.apply) for host in hosts):
            return candidate
    return False


def _candidates(own: Function, gated: bool, row: Tensor) -> Iterator[Activation]:
    if not gated:
        yield from (Activation(name, gated=False) for name in FUNCTIONS)
        return
    for interleaved in (False, True):
        channel = torch.arange(row.shape[1], device=row.device)
        is_gate = channel % 2 == 0 if interleaved else channel < row.shape[1] // 2
        # For a fixed gate, the result is a straight line in `up` until the clamp.
        at_zero, at_small, at_huge = (
            float(own(torch.full_like(row, up).masked_fill(is_gate, _SMALL))[0, 0])
            for up in (0, _SMALL, _HUGE)
        )
        if not (activated := (at_small - at_zero) / _SMALL):
            continue
        limit, up_offset = _rounded((at_huge - at_zero) / activated), _rounded(at_zero / activated)
        form = Activation("silu", True, interleaved, limit if limit < _HUGE / 2 else None, 1.0, up_offset)
        yield from (form._replace(function=name) for name in FUNCTIONS)
        if _SMALL / 2 < activated < _SMALL:
            yield form._replace(alpha=_rounded(math.log(activated / (_SMALL - activated)) / _SMALL))


def _rounded(measured: float) -> float:
    return float(f"{measured:.5g}")

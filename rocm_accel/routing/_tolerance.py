"""Comparing a trial's results with float64."""

from __future__ import annotations

import torch
from torch import Tensor


class WrongResult(Exception):
    pass


def expect_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Every element within ``tolerance`` of the largest expected one (or of 1, if that is more)."""
    if actual.shape != expected.shape:
        raise WrongResult(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    # The extra op makes an error that an earlier launch left pending surface here.
    error = ((actual + 0).cpu().double() - expected).abs().max() / expected.abs().max().clamp(min=1)
    if not error <= tolerance:
        raise WrongResult(f"{what} is off by {error:.1e}, where {tolerance:.1e} is allowed")


def epsilon(*dtypes: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps for dtype in dtypes)

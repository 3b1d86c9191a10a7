"""Comparing a trial's results with float64."""

from __future__ import annotations

import torch
from torch import Tensor

#: An average over thousands of keys is small, and zeros must not pass for it.
_LEAST_SCALE = 0.1
#: A few tokens, and enough elements for their rounding errors to average out.
_BLOCK = 8192


class WrongResult(Exception):
    pass


def expect_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> float:
    """The largest error over the largest expected element, if that is within ``tolerance``."""
    if actual.shape != expected.shape:
        raise WrongResult(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    # The extra op makes an error that an earlier launch left pending surface here.
    difference = (actual + 0).to(expected.device).double() - expected
    error = float(difference.abs().max() / expected.abs().max().clamp(min=_LEAST_SCALE))
    if not error <= tolerance:
        raise WrongResult(f"{what} is off by {error:.1e}, where {tolerance:.1e} is allowed")
    return error


def expect_close_throughout(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Block by block: under a causal mask late tokens are tiny, and their errors would hide."""
    # Zeros do not count: the first rows of a causal bias's gradient would make a block of three elements.
    counts = (expected != 0).flatten().cumsum(0)
    blocks = torch.arange(1, max(int(counts[-1]) // _BLOCK, 1), device=counts.device)
    ends = torch.cat([torch.searchsorted(counts, blocks * _BLOCK), counts.new_tensor([len(counts) - 1])])

    def norms(x: Tensor) -> Tensor:
        totals = x.flatten().square().cumsum(0)[ends]
        return totals.diff(prepend=totals.new_zeros(1)).abs().sqrt()

    sizes = norms(expected)
    error = float((norms(actual.double() - expected) / (sizes + 0.01 * sizes.mean())).max())
    if not error <= tolerance:
        raise WrongResult(f"part of {what} is off by {error:.1e}, where {tolerance:.1e} is allowed")


def for_rope(*dtypes: torch.dtype) -> float:
    return 4 * _epsilon(*dtypes)


def for_attention(dtype: torch.dtype) -> float:
    # fp32 kernels split their products across narrower matrix units.
    return max(8 * _epsilon(dtype), 1e-4)


def _epsilon(*dtypes: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps for dtype in dtypes)

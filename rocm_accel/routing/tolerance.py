"""Comparing a kernel's results with float64."""

from __future__ import annotations

import torch
from torch import Tensor

#: An average over thousands of terms is small, and zeros must not pass for it.
_LEAST_SCALE = 0.1
#: A block holds a few tokens, and enough elements for their rounding errors to average out.
_BLOCK = 8192
#: Statistics of fewer elements say little.
_LEAST_ELEMENTS = 256
#: Bias is counted in the dtype's epsilon. Cutting off the low bits gives 0.36, and rounding gives 0.
_MOST_BIAS = 0.2
_STANDARD_ERRORS = 6


class WrongResult(Exception):
    pass


class Truncated(WrongResult):
    pass


def epsilon(*dtypes: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def expect_right(
    what: str, actual: Tensor, expected: Tensor, tolerance: float, shares_rounding: bool = False
) -> float:
    """Makes the three checks below, and gives the error that ``expect_close`` found."""
    error = expect_close(what, actual, expected, tolerance)
    if int(expected.count_nonzero()) >= _LEAST_ELEMENTS:
        expect_close_throughout(what, actual, expected, tolerance)
        if not shares_rounding:
            expect_unbiased(what, actual, expected)
    return error


def expect_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> float:
    """Gives the largest error over the largest expected element, if that is within ``tolerance``."""
    if actual.shape != expected.shape:
        raise WrongResult(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    # The extra op makes an error that an earlier launch left pending surface here.
    difference = (actual + 0).double() - expected
    error = float(difference.abs().max() / expected.abs().max().clamp(min=_LEAST_SCALE))
    if not error <= tolerance:
        raise WrongResult(f"{what} is off by {error:.1e}, where {tolerance:.1e} is allowed")
    return error


def expect_close_throughout(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Checks block by block, since the errors of tokens with tiny values would hide behind the others."""
    # Zeros do not count: the first rows of a triangular result would make a block of three elements.
    counts = (expected.flatten() != 0).cumsum(0)
    blocks = max(int(counts[-1]) // _BLOCK, 1)
    block_of = (counts // _BLOCK).clamp(max=blocks - 1)

    def norms(x: Tensor) -> Tensor:
        return x.new_zeros(blocks).index_add_(0, block_of, x.flatten().square()).sqrt()

    sizes = norms(expected)
    error = float((norms(actual.double() - expected) / (sizes + 0.01 * sizes.mean())).max())
    if not error <= tolerance:
        raise WrongResult(f"part of {what} is off by {error:.1e}, where {tolerance:.1e} is allowed")


def expect_unbiased(what: str, actual: Tensor, expected: Tensor) -> None:
    """A kernel that truncates to 16 bits passes every tolerance, yet shrinks a model layer by layer."""
    if actual.element_size() != 2:
        return
    growth = (actual.double() - expected) * expected.sign() / expected.abs().mean()
    mean, noise = float(growth.mean()), float(growth.std()) / growth.numel() ** 0.5
    if abs(mean) > max(_MOST_BIAS * epsilon(actual.dtype), _STANDARD_ERRORS * noise):
        direction = "small, as if it were truncated and not rounded" if mean < 0 else "large"
        fault = Truncated if mean < 0 else WrongResult
        raise fault(f"{what} is on average {abs(mean):.2%} too {direction}")

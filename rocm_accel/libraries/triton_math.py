"""Functions that Triton has only through each vendor's library, which its interpreter cannot call."""

# fmt: off

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    result = 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)
    if EXACT:
        # Near zero that difference loses digits, which a large cap magnifies. Taylor's series keeps them.
        square = x * x
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        result = tl.where(square < 0.0625, x + x * square * series, result)
    return result

"""The Triton kernels of the loss: the cross-entropy of a chunk of logits, and scaling a gradient.

Both work in place on buffers of our own. All addresses are 64-bit and all arithmetic is fp32.
"""

# fmt: off

import triton
import triton.language as tl

#: This is below every finite logit. Unlike minus infinity, it can be subtracted from itself.
_LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    result = 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)
    if EXACT:
        # Near zero that difference loses digits which fp32 logits would miss. Taylor's series keeps them.
        square = x * x
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        result = tl.where(square < 0.0625, x + x * square * series, result)
    return result


@triton.jit
def _transform(
    raw: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives the logits, and the slope of the soft cap at each."""
    if CAPPED:
        squashed = _tanh(raw.to(tl.float32) * (scale / softcap), raw.dtype == tl.float32)
        logits, slope = squashed * softcap, 1.0 - squashed * squashed
    else:
        logits, slope = raw.to(tl.float32) * scale, 1.0
    return logits, slope


@triton.jit
def _add_block(logits: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes one step of an online softmax."""
    new_peak = tl.maximum(peak, tl.max(logits))
    return new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak))


@triton.jit
def _gradient(
    raw: tl.tensor, is_label: tl.tensor, peak: tl.tensor, share: tl.tensor, factor: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr,
) -> tl.tensor:
    logits, slope = _transform(raw, scale, softcap, CAPPED)
    gradient = tl.exp(logits - peak) * share - tl.where(is_label, factor, 0.0)
    return (gradient * slope).to(raw.dtype)


@triton.jit(do_not_specialize=["ignore_index"])
def cross_entropy_kernel(
    chunk: tl.tensor, labels: tl.tensor, losses: tl.tensor, factors: tl.tensor,
    ignore_index: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr,
    ROW_STRIDE: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """A program takes one row. Given ``factors``, it overwrites it with its gradient times its factor."""
    token = tl.program_id(0)
    row = chunk + token.to(tl.int64) * ROW_STRIDE
    label = tl.load(labels + token)
    in_range = (label >= 0) & (label < VOCABULARY)
    is_ignored = label == ignore_index
    chosen, _ = _transform(tl.load(row + label, in_range, other=0.0), scale, softcap, CAPPED)

    # Only the last block is masked, since a mask with an odd bound rules out wide loads.
    whole: tl.constexpr = (VOCABULARY - 1) // BLOCK * BLOCK
    column = tl.arange(0, BLOCK)
    in_last = column < VOCABULARY - whole
    peak, total = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, whole, BLOCK):
        raw = tl.load(row + start + column, eviction_policy="evict_last")
        logits, _slope = _transform(raw, scale, softcap, CAPPED)
        peak, total = _add_block(logits, peak, total)
    last = tl.load(row + whole + column, in_last, other=0.0, eviction_policy="evict_first")
    last_logits, _last_slope = _transform(last, scale, softcap, CAPPED)
    peak, total = _add_block(tl.where(in_last, last_logits, -float("inf")), peak, total)

    # During graph capture only the device sees the labels. A bad one must not pass for a result.
    loss = tl.where(in_range, peak - chosen + tl.log(total), float("nan"))
    tl.store(losses + token, tl.where(is_ignored, 0.0, loss))

    if factors is not None:
        factor = tl.where(is_ignored, 0.0, tl.load(factors + token) * scale)
        share, place = factor / total, label.to(tl.int32)
        # Every thread must have read the label's logit before one overwrites it.
        tl.debug_barrier()
        gradient = _gradient(last, column == place - whole, peak, share, factor, scale, softcap, CAPPED)
        tl.store(row + whole + column, gradient, in_last, eviction_policy="evict_first")
        # This runs backwards, since the row's end is the likeliest part to be in the cache still.
        for done in range(0, whole, BLOCK):
            first = whole - BLOCK - done
            raw = tl.load(row + first + column, eviction_policy="evict_first")
            gradient = _gradient(raw, column == place - first, peak, share, factor, scale, softcap, CAPPED)
            tl.store(row + first + column, gradient, eviction_policy="evict_first")


@triton.jit
def scale_kernel(gradient: tl.tensor, factor: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A factor of 1, which only the device knows of, costs no memory traffic."""
    value = tl.load(factor)
    if value != 1.0:
        index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        scaled = tl.load(gradient + index, index < size).to(tl.float32) * value
        tl.store(gradient + index, scaled.to(gradient.dtype.element_ty), index < size)

"""The Triton kernels of the causal convolution.

A program walks along a run of tokens for a block of channels, and keeps the last three inputs in registers.
So each element is read once, and the backward pass works each activation out only once more. A dilated
convolution is several plain ones, each on every n-th token.

A number in a name counts steps back: ``x2`` is the input of two steps ago, and ``w2`` is its tap.
"""

# fmt: off

import triton
import triton.language as tl

#: A run reads this many steps before its own, and the backward pass as many after them.
_HALO = tl.constexpr(3)
#: Loads run this many steps ahead of their use, since nothing else hides their latency.
_AHEAD = tl.constexpr(4)
_VARYING = ["length", "runs", "run_length", "x_batch", "x_token", "documents_batch", "documents_token"]


@triton.jit(do_not_specialize=_VARYING)
def conv_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, documents: tl.tensor, out: tl.tensor,
    length: tl.tensor, runs: tl.tensor, run_length: tl.tensor,
    x_batch: tl.tensor, x_token: tl.tensor, x_channel: tl.tensor,
    documents_batch: tl.tensor, documents_token: tl.tensor,
    weight_channel: tl.tensor, weight_tap: tl.tensor, bias_channel: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    _, batch, channel, first, end = _place(length, runs, run_length, CHANNELS, DILATION, BLOCK)
    is_channel = channel < CHANNELS
    w0, w1, w2, w3 = _load_taps(weight + channel * weight_channel, weight_tap, is_channel, TAPS)
    offset = _load_bias(bias, channel * bias_channel, is_channel)
    x += batch * x_batch * ALIGN + channel * x_channel
    out += batch * length * CHANNELS + channel
    row = batch * documents_batch

    token = first - _HALO * DILATION
    x1, x2, x3 = _zeros(BLOCK)
    xa, xb, xc, xd = _load_four(x, token, x_token, 0, end, is_channel, DILATION, ALIGN)
    previous = _load_document(documents, row, token, documents_token, end)
    document = previous
    while token < end:
        for _step in tl.static_range(_AHEAD):
            x0, xa, xb, xc = xa.to(tl.float32), xb, xc, xd
            xd = _load(x, token + _AHEAD * DILATION, x_token, 0, end, is_channel, ALIGN)
            if documents is not None:
                x1, x2, x3 = _kept_if(document == previous, x1, x2, x3)
                previous = document
                document = _load_document(documents, row, token + DILATION, documents_token, end)
            total = _filter(offset, x0, x1, x2, x3, w0, w1, w2, w3, TAPS)
            if SILU:
                total *= _sigmoid(total)
            is_own = is_channel & (token >= first) & (token < end)
            tl.store(out + token.to(tl.int64) * CHANNELS, total.to(out.dtype.element_ty), is_own)
            x1, x2, x3 = x0, x1, x2
            token += DILATION


@triton.jit(do_not_specialize=[*_VARYING, "grad_batch", "grad_token"])
def conv_backward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, documents: tl.tensor, grad: tl.tensor,
    out: tl.tensor, partial_sums: tl.tensor,
    length: tl.tensor, runs: tl.tensor, run_length: tl.tensor,
    x_batch: tl.tensor, x_token: tl.tensor, x_channel: tl.tensor,
    grad_batch: tl.tensor, grad_token: tl.tensor, grad_channel: tl.tensor,
    documents_batch: tl.tensor, documents_token: tl.tensor,
    weight_channel: tl.tensor, weight_tap: tl.tensor, bias_channel: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """``out`` gets the input's gradient, and ``partial_sums`` this run's share of the weights'."""
    run, batch, channel, first, end = _place(length, runs, run_length, CHANNELS, DILATION, BLOCK)
    is_channel = channel < CHANNELS
    w0, w1, w2, w3 = _load_taps(weight + channel * weight_channel, weight_tap, is_channel, TAPS)
    offset = _load_bias(bias, channel * bias_channel, is_channel)
    x += batch * x_batch * ALIGN + channel * x_channel
    grad += batch * grad_batch * ALIGN + channel * grad_channel
    out += batch * length * CHANNELS + channel
    row, last = batch * documents_batch, end + _HALO * DILATION
    readable = tl.minimum(last, length)

    token = first - _HALO * DILATION
    x1, x2, x3 = _zeros(BLOCK)
    # These are the input's gradients so far, and the sums for the taps and the bias.
    d1, d2, d3 = _zeros(BLOCK)
    s1, s2, s3 = _zeros(BLOCK)
    s0, bias_sum = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    xa, xb, xc, xd = _load_four(x, token, x_token, 0, readable, is_channel, DILATION, ALIGN)
    ga, gb, gc, gd = _load_four(grad, token, grad_token, first, readable, is_channel, DILATION, ALIGN)
    previous = _load_document(documents, row, token, documents_token, readable)
    document, steps_in = previous, token * 0
    while token < last:
        for _step in tl.static_range(_AHEAD):
            x0, xa, xb, xc = xa.to(tl.float32), xb, xc, xd
            g0, ga, gb, gc = ga.to(tl.float32), gb, gc, gd
            xd = _load(x, token + _AHEAD * DILATION, x_token, 0, readable, is_channel, ALIGN)
            gd = _load(grad, token + _AHEAD * DILATION, grad_token, 0, readable, is_channel, ALIGN)
            if documents is not None:
                x1, x2, x3 = _kept_if(document == previous, x1, x2, x3)
                steps_in = tl.where(document == previous, steps_in + 1, 0)
                previous = document
                document = _load_document(documents, row, token + DILATION, documents_token, readable)
            if SILU:
                total = _filter(offset, x0, x1, x2, x3, w0, w1, w2, w3, TAPS)
                curve = _sigmoid(total)
                g0 *= curve * (1.0 + total * (1.0 - curve))
            if partial_sums is not None:
                counted = tl.where(token < end, g0, 0.0)
                s0, s1, s2, s3 = s0 + counted * x0, s1 + counted * x1, s2 + counted * x2, s3 + counted * x3
                bias_sum += counted
            done = _passed_back(d3, g0, w3, documents, steps_in, 3, TAPS)
            d3 = _passed_back(d2, g0, w2, documents, steps_in, 2, TAPS)
            d2 = _passed_back(d1, g0, w1, documents, steps_in, 1, TAPS)
            d1 = g0 * w0
            behind = token - _HALO * DILATION
            is_own = is_channel & (behind >= first) & (behind < end)
            tl.store(out + behind.to(tl.int64) * CHANNELS, done.to(out.dtype.element_ty), is_own)
            x1, x2, x3 = x0, x1, x2
            token += DILATION
    if partial_sums is not None:
        partial_sums += run.to(tl.int64) * (TAPS + (bias is not None)) * CHANNELS + channel
        for back in tl.static_range(TAPS):
            tl.store(partial_sums + (TAPS - 1 - back) * CHANNELS, s0, is_channel)
            s0, s1, s2 = s1, s2, s3
        if bias is not None:
            tl.store(partial_sums + TAPS * CHANNELS, bias_sum, is_channel)


@triton.jit(do_not_specialize=["x_batch", "state_batch"])
def conv_step(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, state: tl.tensor, out: tl.tensor,
    x_batch: tl.tensor, x_channel: tl.tensor,
    state_batch: tl.tensor, state_channel: tl.tensor, state_token: tl.tensor,
    weight_channel: tl.tensor, weight_tap: tl.tensor, bias_channel: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, STATE_LENGTH: tl.constexpr,
    BLOCK: tl.constexpr, WINDOW: tl.constexpr,
) -> None:
    """Each channel's window holds its state and then its new input."""
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    channel = ((tl.program_id(0) % blocks) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    is_channel, place = channel < CHANNELS, tl.arange(0, WINDOW).to(tl.int64)[None, :]
    state += batch * state_batch + channel[:, None] * state_channel + place * state_token
    window = tl.load(state, is_channel[:, None] & (place < STATE_LENGTH), other=0.0).to(tl.float32)
    newest = tl.load(x + batch * x_batch + channel * x_channel, is_channel, other=0.0).to(tl.float32)
    window = tl.where(place == STATE_LENGTH, newest[:, None], window)

    tap = place - (STATE_LENGTH + 1 - TAPS)
    is_tap = is_channel[:, None] & (tap >= 0) & (tap < TAPS)
    taps = tl.load(weight + channel[:, None] * weight_channel + tap * weight_tap, is_tap, other=0.0)
    total = tl.sum(tl.where(is_tap, window * taps.to(tl.float32), 0.0), 1)
    total += _load_bias(bias, channel * bias_channel, is_channel)
    if SILU:
        total *= _sigmoid(total)
    tl.store(out + batch * CHANNELS + channel, total.to(out.dtype.element_ty), is_channel)
    # One thread may overwrite what another reads.
    tl.debug_barrier()
    is_kept = is_channel[:, None] & (place > 0) & (place <= STATE_LENGTH)
    tl.store(state - state_token, window.to(state.dtype.element_ty), is_kept)


@triton.jit
def _place(
    length: tl.tensor, runs: tl.tensor, run_length: tl.tensor,
    CHANNELS: tl.constexpr, DILATION: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Gives this program's run, row and channels, its first token and the token that it stops before."""
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    run = tl.program_id(0) // blocks
    channel = (tl.program_id(0) % blocks) * BLOCK + tl.arange(0, BLOCK)
    first = (run // DILATION % runs) * run_length * DILATION + run % DILATION
    end = tl.minimum(first + run_length * DILATION, length)
    return run, (run // DILATION // runs).to(tl.int64), channel.to(tl.int64), first, end


@triton.jit
def _load(
    channels: tl.tensor, token: tl.tensor, stride: tl.tensor, start: tl.tensor, end: tl.tensor,
    mask: tl.tensor, ALIGN: tl.constexpr,
) -> tl.tensor:
    mask &= (token >= start) & (token < end)
    return tl.load(channels + token.to(tl.int64) * stride * ALIGN, mask, other=0.0)


@triton.jit
def _load_four(
    channels: tl.tensor, token: tl.tensor, stride: tl.tensor, start: tl.tensor, end: tl.tensor,
    mask: tl.tensor, DILATION: tl.constexpr, ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return (
        _load(channels, token, stride, start, end, mask, ALIGN),
        _load(channels, token + DILATION, stride, start, end, mask, ALIGN),
        _load(channels, token + 2 * DILATION, stride, start, end, mask, ALIGN),
        _load(channels, token + 3 * DILATION, stride, start, end, mask, ALIGN),
    )


@triton.jit
def _zeros(BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """They are three values. If a loop moves one value between names, Triton takes those for constants."""
    return tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)


@triton.jit
def _load_document(
    documents: tl.tensor, row: tl.tensor, token: tl.tensor, stride: tl.tensor, end: tl.tensor
) -> tl.tensor:
    number = token
    if documents is not None:
        # A mask would become a branch, below which AMD's compiler moves the loads that should run ahead.
        number = tl.load(documents + row + tl.maximum(tl.minimum(token, end - 1), 0).to(tl.int64) * stride)
    return number


@triton.jit
def _load_taps(
    weight: tl.tensor, stride: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """In the place of a missing tap it loads another, which is never used."""
    step = tl.full((), 0, tl.int64) + stride
    return (
        tl.load(weight + (TAPS - 1) * step, mask, other=0.0).to(tl.float32),
        tl.load(weight + (4 * TAPS - 2) % TAPS * step, mask, other=0.0).to(tl.float32),
        tl.load(weight + (4 * TAPS - 3) % TAPS * step, mask, other=0.0).to(tl.float32),
        tl.load(weight + (4 * TAPS - 4) % TAPS * step, mask, other=0.0).to(tl.float32),
    )


@triton.jit
def _load_bias(bias: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.zeros(mask.shape, tl.float32)
    if bias is not None:
        values = tl.load(bias + at, mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """These kernels are close to being limited by arithmetic, so it has the fewest instructions."""
    below = 1.0 + tl.exp2(x * -1.4426950408889634)
    return tl.rsqrt(below * below)


@triton.jit
def _kept_if(
    is_same: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.where(is_same, x1, 0.0), tl.where(is_same, x2, 0.0), tl.where(is_same, x3, 0.0)


@triton.jit
def _filter(
    offset: tl.tensor, x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, TAPS: tl.constexpr,
) -> tl.tensor:
    """A missing tap is skipped, since a product with zero would let NaN through."""
    total = offset + x0 * w0
    if TAPS > 1:
        total += x1 * w1
    if TAPS > 2:
        total += x2 * w2
    if TAPS > 3:
        total += x3 * w3
    return total


@triton.jit
def _passed_back(
    total: tl.tensor, grad: tl.tensor, tap: tl.tensor, documents: tl.tensor, steps_in: tl.tensor,
    BACK: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:
    """Adds a token's share to the gradient of the input ``BACK`` steps before it in its document."""
    if BACK < TAPS:
        added = total + grad * tap
        total = added if documents is None else tl.where(steps_in >= BACK, added, total)
    return total

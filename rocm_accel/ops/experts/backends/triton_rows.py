"""Triton kernels around the products: the activation, the sum over a token's experts, and their gradients.

All tensors are contiguous, addresses are 64-bit and arithmetic is fp32.
"""

# fmt: off

import triton
import triton.language as tl

from rocm_accel.ops.glu.backends.triton_kernel import activate


@triton.jit
def _tile(width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, and its first channel."""
    blocks = tl.cdiv(width, BLOCK)
    row = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)
    return row.to(tl.int64)[:, None], tl.program_id(0) % blocks * BLOCK


@triton.jit
def _function_and_slope(x: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr) -> tuple[tl.tensor, ...]:
    if FUNCTION == "silu" or FUNCTION == "gelu" or FUNCTION == "gelu_tanh":
        # x sigmoid(alpha x) is silu(alpha x) / alpha.
        y, slope = activate(ALPHA * x, FUNCTION)
        y *= 1 / ALPHA
    elif FUNCTION == "relu":
        y, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif FUNCTION == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        y, slope = positive * positive, 2 * positive
    else:
        y, slope = x, 1.0
    return y, slope


@triton.jit
def _load_gate_and_up(
    projected: tl.tensor, row: tl.tensor, is_row: tl.tensor, first: tl.tensor,
    width: tl.tensor, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    projected += row * 2 * width
    if INTERLEAVED:
        # One wide load is split in registers, since loads of every other channel would not vectorise.
        channel = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(projected + channel, is_row & (channel < 2 * width), 0)
        gate, up = tl.split(tl.reshape(both, (both.shape[0], BLOCK, 2)))
    else:
        channel = first + tl.arange(0, BLOCK)[None, :]
        gate = tl.load(projected + channel, is_row & (channel < width), 0)
        up = tl.load(projected + width + channel, is_row & (channel < width), 0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _store_gate_and_up(
    projected: tl.tensor, row: tl.tensor, is_row: tl.tensor, first: tl.tensor, gate: tl.tensor, up: tl.tensor,
    width: tl.tensor, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    projected += row * 2 * width
    gate, up = gate.to(projected.dtype.element_ty), up.to(projected.dtype.element_ty)
    if INTERLEAVED:
        channel = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        tl.store(projected + channel, tl.interleave(gate, up), is_row & (channel < 2 * width))
    else:
        channel = first + tl.arange(0, BLOCK)[None, :]
        tl.store(projected + channel, gate, is_row & (channel < width))
        tl.store(projected + width + channel, up, is_row & (channel < width))


@triton.jit
def _gate_and_slopes(
    gate: tl.tensor, up: tl.tensor,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives the product, and its derivatives by ``gate`` and by ``up``."""
    if LIMIT is not None:
        # Comparisons keep a NaN, as torch.clamp does. tl.minimum would drop it.
        is_gate_clamped, is_up_clamped = gate > LIMIT, tl.abs(up) > LIMIT
        gate = tl.where(is_gate_clamped, LIMIT, gate)
        up = tl.where(is_up_clamped, tl.where(up > 0, LIMIT, -LIMIT), up)
    activated, slope = _function_and_slope(gate, FUNCTION, ALPHA)
    up += UP_OFFSET
    by_gate, by_up = slope * up, activated
    if LIMIT is not None:
        by_gate, by_up = tl.where(is_gate_clamped, 0.0, by_gate), tl.where(is_up_clamped, 0.0, by_up)
    return activated * up, by_gate, by_up


@triton.jit(do_not_specialize=["slots"])
def activation_kernel(
    projected: tl.tensor, hidden: tl.tensor,
    slots: tl.tensor, width: tl.tensor,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    row, first = _tile(width, ROWS, BLOCK)
    channel = first + tl.arange(0, BLOCK)[None, :]
    at, inside = row * width + channel, (row < slots) & (channel < width)
    if GATED:
        gate, up = _load_gate_and_up(projected, row, row < slots, first, width, INTERLEAVED, BLOCK)
        result = _gate_and_slopes(gate, up, FUNCTION, LIMIT, ALPHA, UP_OFFSET)[0]
    else:
        result = _function_and_slope(tl.load(projected + at, inside).to(tl.float32), FUNCTION, ALPHA)[0]
    tl.store(hidden + at, result.to(hidden.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["slots"])
def activation_backward_kernel(
    projected: tl.tensor, grad_hidden: tl.tensor, routing_weights: tl.tensor, order: tl.tensor,
    grad_projected: tl.tensor, weighted_hidden: tl.tensor, grad_routing: tl.tensor,
    slots: tl.tensor, width: tl.tensor,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """``grad_hidden`` has not been scaled by the routing weight yet, so its dot product with the recomputed
    activation is that weight's gradient, and the experts' outputs need not be saved."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_row = row < slots
    slot = tl.load(order + row, is_row, 0)
    scale = tl.load(routing_weights + slot).to(tl.float32)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, width, BLOCK):
        channel = first + tl.arange(0, BLOCK)[None, :]
        at, inside = row * width + channel, is_row & (channel < width)
        grad = tl.load(grad_hidden + at, inside, 0).to(tl.float32)
        if GATED:
            gate, up = _load_gate_and_up(projected, row, is_row, first, width, INTERLEAVED, BLOCK)
            hidden, by_gate, by_up = _gate_and_slopes(gate, up, FUNCTION, LIMIT, ALPHA, UP_OFFSET)
            by_gate, by_up = scale * grad * by_gate, scale * grad * by_up
            _store_gate_and_up(grad_projected, row, is_row, first, by_gate, by_up, width, INTERLEAVED, BLOCK)
        else:
            up = tl.load(projected + at, inside, 0).to(tl.float32)
            hidden, slope = _function_and_slope(up, FUNCTION, ALPHA)
            tl.store(grad_projected + at, (scale * grad * slope).to(grad_projected.dtype.element_ty), inside)
        tl.store(weighted_hidden + at, (scale * hidden).to(weighted_hidden.dtype.element_ty), inside)
        products += grad * hidden
    tl.store(grad_routing + slot, tl.sum(products, 1, keep_dims=True), is_row)


@triton.jit(do_not_specialize=["slots"])
def gather_kernel(
    tokens: tl.tensor, order: tl.tensor, out: tl.tensor,
    slots: tl.tensor, width: tl.tensor,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    row, first = _tile(width, ROWS, BLOCK)
    channel = first + tl.arange(0, BLOCK)[None, :]
    inside = (row < slots) & (channel < width)
    token = tl.load(order + row, row < slots, 0).to(tl.int64) // TOP_K
    tl.store(out + row * width + channel, tl.load(tokens + token * width + channel, inside), inside)


@triton.jit(do_not_specialize=["tokens"])
def combine_kernel(
    rows: tl.tensor, routing_weights: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, width: tl.tensor,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Sums each token's slots, with weights if there are weights."""
    token, first = _tile(width, ROWS, BLOCK)
    channel = first + tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (channel < width)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        row = tl.load(rows + slot * width + channel, inside).to(tl.float32)
        if routing_weights is not None:
            row *= tl.load(routing_weights + slot, token < tokens).to(tl.float32)
        total += row
    tl.store(out + token * width + channel, total.to(out.dtype.element_ty), inside)


@triton.jit
def bias_gradient_kernel(
    grad: tl.tensor, routing_weights: tl.tensor, out: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Sums each expert's sorted rows, with weights if there are weights."""
    blocks = tl.cdiv(width, BLOCK)
    expert = tl.program_id(0) // blocks
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        inside = (row < end) & (channel < width)[None, :]
        rows = tl.load(grad + row.to(tl.int64) * width + channel[None, :], inside, 0).to(tl.float32)
        if routing_weights is not None:
            rows *= tl.load(routing_weights + tl.load(order + row, row < end, 0), row < end, 0).to(tl.float32)
        total += rows
    out += expert.to(tl.int64) * width + channel
    tl.store(out, tl.sum(total, 0).to(out.dtype.element_ty), channel < width)

"""The Triton kernels of the gated activations. Each reads and writes every element once.

For halves of one tensor, ``gate`` and ``up`` are the same pointer, and differ in the column they start at.
"""

# fmt: off

import triton
import triton.language as tl

from rocm_accel.libraries.triton_rows import offsets, varying


@triton.jit
def _sigmoid(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives its derivative too. The usual ``s * (1 - s)`` loses its digits as ``s`` nears 1."""
    small = tl.exp(-tl.abs(x))
    # This is 1 / (1 + small). On AMD GPUs a division takes ten instructions.
    upper = tl.rsqrt((1.0 + small) * (1.0 + small))
    lower = small * upper
    return tl.where(x < 0, lower, upper), lower * upper


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Gives the activation and its derivative. All but a sigmoid are ``x`` times a curve from 0 to 1."""
    if ACTIVATION == "gelu":
        curve = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi).
        curve, slope = _sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
        slope *= 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x)
    else:
        curve, slope = _sigmoid(x)
    if ACTIVATION != "sigmoid":
        curve, slope = x * curve, curve + x * slope
    return curve, slope


@triton.jit
def _tile(
    rows: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    across: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    row = tl.program_id(0) // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(0) % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return row, column, (row < rows)[:, None] & (column < WIDTH)[None, :]


@triton.jit(do_not_specialize=varying("gate", "up", "out"))
def glu_forward(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor,
    rows: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    gate_outer: tl.tensor, gate_middle: tl.tensor, gate_inner: tl.tensor, gate_column: tl.tensor,
    up_outer: tl.tensor, up_middle: tl.tensor, up_inner: tl.tensor, up_column: tl.tensor,
    out_outer: tl.tensor, out_middle: tl.tensor, out_inner: tl.tensor, out_column: tl.tensor,
    ACTIVATION: tl.constexpr, GATE_START: tl.constexpr, UP_START: tl.constexpr, WIDTH: tl.constexpr,
    FLAT: tl.constexpr, ALIGN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row, column, mask = _tile(rows, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    in_gate, in_up = column + GATE_START, column + UP_START
    at = offsets(row, in_gate, middle, inner, gate_outer, gate_middle, gate_inner, gate_column, FLAT, ALIGN)
    gates = tl.load(gate + at, mask)
    at = offsets(row, in_up, middle, inner, up_outer, up_middle, up_inner, up_column, FLAT, ALIGN)
    ups = tl.load(up + at, mask).to(tl.float32)
    activated, _ = activate(gates.to(tl.float32), ACTIVATION)
    # This rounds where PyTorch's two operations round.
    result = activated.to(gates.dtype).to(tl.float32) * ups
    at = offsets(row, column, middle, inner, out_outer, out_middle, out_inner, out_column, FLAT, ALIGN)
    tl.store(out + at, result.to(gates.dtype), mask)


@triton.jit(do_not_specialize=varying("gate", "up", "grad", "out"))
def glu_backward(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, grad_gate: tl.tensor, grad_up: tl.tensor,
    rows: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    gate_outer: tl.tensor, gate_middle: tl.tensor, gate_inner: tl.tensor, gate_column: tl.tensor,
    up_outer: tl.tensor, up_middle: tl.tensor, up_inner: tl.tensor, up_column: tl.tensor,
    grad_outer: tl.tensor, grad_middle: tl.tensor, grad_inner: tl.tensor, grad_column: tl.tensor,
    out_outer: tl.tensor, out_middle: tl.tensor, out_inner: tl.tensor, out_column: tl.tensor,
    ACTIVATION: tl.constexpr, GATE_START: tl.constexpr, UP_START: tl.constexpr, WIDTH: tl.constexpr,
    FLAT: tl.constexpr, ALIGN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """``grad_gate`` and ``grad_up`` share the strides of ``out``."""
    row, column, mask = _tile(rows, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    in_gate, in_up = column + GATE_START, column + UP_START
    at = offsets(row, in_gate, middle, inner, gate_outer, gate_middle, gate_inner, gate_column, FLAT, ALIGN)
    gates = tl.load(gate + at, mask)
    at = offsets(row, in_up, middle, inner, up_outer, up_middle, up_inner, up_column, FLAT, ALIGN)
    ups = tl.load(up + at, mask).to(tl.float32)
    at = offsets(row, column, middle, inner, grad_outer, grad_middle, grad_inner, grad_column, FLAT, ALIGN)
    grads = tl.load(grad + at, mask).to(tl.float32)
    activated, derivative = activate(gates.to(tl.float32), ACTIVATION)
    at = offsets(row, in_gate, middle, inner, out_outer, out_middle, out_inner, out_column, FLAT, ALIGN)
    tl.store(grad_gate + at, (grads * ups * derivative).to(gates.dtype), mask)
    at = offsets(row, in_up, middle, inner, out_outer, out_middle, out_inner, out_column, FLAT, ALIGN)
    tl.store(grad_up + at, (grads * activated).to(gates.dtype), mask)

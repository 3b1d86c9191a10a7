"""The Triton RMSNorm kernels. A program holds whole rows, so every element is read once.

The backward pass works each row's scale out again. That costs no memory traffic, and saves the forward
pass an allocation.

A row has ``GROUPS`` parts of ``WIDTH`` elements, which are normalised apart. A program keeps to one of them,
so that it needs only that part of the weight. Whatever is given as None is compiled out.
"""

# fmt: off

import triton
import triton.language as tl

from rocm_accel.libraries.triton_rows import offsets, varying
from rocm_accel.ops.glu.backends.triton_kernel import activate


@triton.jit(do_not_specialize=varying("x", "gate", "out"))
def norm_forward(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, out: tl.tensor,
    rows: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    x_outer: tl.tensor, x_middle: tl.tensor, x_inner: tl.tensor, x_column: tl.tensor,
    gate_outer: tl.tensor, gate_middle: tl.tensor, gate_inner: tl.tensor, gate_column: tl.tensor,
    out_outer: tl.tensor, out_middle: tl.tensor, out_inner: tl.tensor, out_column: tl.tensor,
    weight_column: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, ROUND_TO: tl.constexpr, GATE_ROUND_TO: tl.constexpr, ACTIVATION: tl.constexpr,
    GATE_FIRST: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, FLAT: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) // GROUPS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column, in_group = _columns(WIDTH, GROUPS, BLOCK_COLUMNS)
    mask = (row < rows)[:, None] & in_group[None, :]
    at = offsets(row, column, middle, inner, x_outer, x_middle, x_inner, x_column, FLAT, ALIGN)
    values = tl.load(x + at, mask, other=0.0).to(tl.float32)
    if weight is not None:
        # Given one row of weights between two roundings, Triton moves the whole tile through shared memory.
        gain_mask = in_group[None, :] if gate is None else mask
        gain = _load_gain(weight, weight_column, column, gain_mask, OFFSET)
    if gate is not None:
        at = offsets(row, column, middle, inner, gate_outer, gate_middle, gate_inner, gate_column,
                     FLAT, ALIGN)
        factor, _ = activate(tl.load(gate + at, mask, other=0.0).to(tl.float32), ACTIVATION)
        if GATE_FIRST:
            values *= factor
    values *= tl.rsqrt(tl.sum(values * values, 1) * (1.0 / WIDTH) + eps)[:, None]
    if weight is not None:
        values = values.to(ROUND_TO).to(tl.float32) * gain
    if gate is not None:  # noqa: SIM102
        if not GATE_FIRST:
            values = values.to(GATE_ROUND_TO).to(tl.float32) * factor
    at = offsets(row, column, middle, inner, out_outer, out_middle, out_inner, out_column, FLAT, ALIGN)
    tl.store(out + at, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=varying("x", "gate", "grad", "out"))
def norm_backward(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, grad: tl.tensor,
    out: tl.tensor, grad_gate: tl.tensor, partial_sums: tl.tensor,
    rows: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    x_outer: tl.tensor, x_middle: tl.tensor, x_inner: tl.tensor, x_column: tl.tensor,
    gate_outer: tl.tensor, gate_middle: tl.tensor, gate_inner: tl.tensor, gate_column: tl.tensor,
    grad_outer: tl.tensor, grad_middle: tl.tensor, grad_inner: tl.tensor, grad_column: tl.tensor,
    out_outer: tl.tensor, out_middle: tl.tensor, out_inner: tl.tensor, out_column: tl.tensor,
    weight_column: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, ACTIVATION: tl.constexpr, GATE_FIRST: tl.constexpr,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, FLAT: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """``out`` gets the input's gradient, and ``partial_sums`` this program's share of the weight's.

    ``grad_gate`` has the strides of ``out``.
    """
    column, in_group = _columns(WIDTH, GROUPS, BLOCK_COLUMNS)
    if weight is not None:
        gain = _load_gain(weight, weight_column, column, in_group[None, :], OFFSET)
    grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    first_row = tl.program_id(0) // GROUPS * BLOCK_ROWS
    while first_row < rows:
        row = first_row + tl.arange(0, BLOCK_ROWS)
        mask = (row < rows)[:, None] & in_group[None, :]
        at = offsets(row, column, middle, inner, x_outer, x_middle, x_inner, x_column, FLAT, ALIGN)
        values = tl.load(x + at, mask, other=0.0).to(tl.float32)
        at = offsets(row, column, middle, inner, grad_outer, grad_middle, grad_inner, grad_column,
                     FLAT, ALIGN)
        grads = tl.load(grad + at, mask, other=0.0).to(tl.float32)
        if gate is not None:
            at = offsets(row, column, middle, inner, gate_outer, gate_middle, gate_inner, gate_column,
                         FLAT, ALIGN)
            factor, slope = activate(tl.load(gate + at, mask, other=0.0).to(tl.float32), ACTIVATION)
            # The slope gathers the factors of the gate's gradient as they become known.
            if GATE_FIRST:
                slope *= values
                values *= factor
            else:
                slope *= grads
                grads *= factor
        scale = tl.rsqrt(tl.sum(values * values, 1) * (1.0 / WIDTH) + eps)
        # With eps = 0, a row past the end would put NaN into the weight's gradient.
        scale = tl.where(row < rows, scale, 0.0)[:, None]
        values *= scale
        grad_weight += grads * values
        if weight is not None:
            grads *= gain
        grads = (grads - values * (tl.sum(grads * values, 1) * (1.0 / WIDTH))[:, None]) * scale
        at = offsets(row, column, middle, inner, out_outer, out_middle, out_inner, out_column, FLAT, ALIGN)
        if gate is not None:
            if GATE_FIRST:
                slope *= grads
                grads *= factor
            else:
                slope *= values
                if weight is not None:
                    slope *= gain
            if grad_gate is not None:
                tl.store(grad_gate + at, slope.to(grad_gate.dtype.element_ty), mask)
        tl.store(out + at, grads.to(out.dtype.element_ty), mask)
        first_row += tl.num_programs(0) // GROUPS * BLOCK_ROWS
    if partial_sums is not None:
        place = tl.program_id(0) // GROUPS * (GROUPS * WIDTH) + column
        tl.store(partial_sums + place, tl.sum(grad_weight, 0), in_group)


@triton.jit(do_not_specialize=["rows"])
def sum_rows(
    partial_sums: tl.tensor, out: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Sums in a fixed order, unlike atomics, so that the weight's gradient is the same on every run."""
    column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    first_row = 0
    while first_row < rows:
        row = first_row + tl.arange(0, BLOCK_ROWS)
        mask = (row < rows)[:, None] & (column < WIDTH)[None, :]
        total += tl.load(partial_sums + row[:, None] * WIDTH + column[None, :], mask, other=0.0)
        first_row += BLOCK_ROWS
    tl.store(out + column, tl.sum(total, 0).to(out.dtype.element_ty), column < WIDTH)


@triton.jit
def _columns(
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives a block of columns from the start of this program's group, and which of them lie in it."""
    column = tl.arange(0, BLOCK_COLUMNS)
    in_group = column < WIDTH
    if GROUPS > 1:
        column += tl.program_id(0) % GROUPS * WIDTH
    return column, in_group


@triton.jit
def _load_gain(
    weight: tl.tensor, stride: tl.tensor, column: tl.tensor, mask: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    at, mask = tl.broadcast(column[None, :].to(tl.int64) * stride, mask)
    return tl.load(weight + at, mask, other=0.0).to(tl.float32) + OFFSET

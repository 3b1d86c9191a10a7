"""Addressing the rows of tensors with up to four axes and any strides, inside a Triton kernel."""

# fmt: off

import triton
import triton.language as tl


def varying(*tensors: str) -> list[str]:
    """Name the arguments that change with the batch. Specialising on them would recompile the kernel."""
    strides = [f"{tensor}_{axis}" for tensor in tensors for axis in ("outer", "middle", "inner")]
    return ["rows", "middle", "inner", *strides]


@triton.jit
def offsets(
    row: tl.tensor, column: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    outer_stride: tl.tensor, middle_stride: tl.tensor, inner_stride: tl.tensor, column_stride: tl.tensor,
    FLAT: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tensor:
    """Return a [row, column] tile of 64-bit offsets. ``row_layout.describe_rows`` gives the arguments."""
    if FLAT:
        start = row.to(tl.int64) * inner_stride
    else:
        start = (row % inner).to(tl.int64) * inner_stride
        start += (row // inner % middle).to(tl.int64) * middle_stride
        start += (row // inner // middle).to(tl.int64) * outer_stride
    return (start * ALIGN)[:, None] + (column.to(tl.int64) * column_stride)[None, :]

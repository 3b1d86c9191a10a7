"""The two Triton kernels of a low-rank adapter. Each product has a narrow side, so memory bounds it.

A product in fp32 is many times slower than one in bf16. So fp32 and fp16 values are split into bf16 pieces,
which add up to them exactly, and whose products are exact.
"""

# fmt: off

import triton
import triton.language as tl


@triton.jit
def _piece(x: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """Gives the bf16 value nearest to what ``NUMBER`` such values before it have left over."""
    for _ in tl.static_range(NUMBER):
        x = x.to(tl.float32) - x.to(tl.bfloat16).to(tl.float32)
    return x.to(tl.bfloat16)


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    if PRODUCT == "pieces":
        # This has 16 bits, which is enough for a result that is then rounded to 11 or fewer.
        total = tl.dot(_piece(left, 1), _piece(right, 0), total)
        total = tl.dot(_piece(left, 0), _piece(right, 1), total)
        total = tl.dot(_piece(left, 0), _piece(right, 0), total)
    elif PRODUCT == "bfloat16":
        total = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), total)
    elif PRODUCT == "float16":
        total = tl.dot(left.to(tl.float16), right.to(tl.float16), total)
    else:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    return total


@triton.jit
def narrow(
    wide: tl.tensor, keep: tl.tensor, thin: tl.tensor, out: tl.tensor,
    rows: tl.tensor, terms: tl.tensor, span: tl.tensor, factor: tl.tensor,
    wide_row: tl.tensor, wide_term: tl.tensor, keep_row: tl.tensor, keep_term: tl.tensor,
    thin_term: tl.tensor, thin_rank: tl.tensor, out_row: tl.tensor, out_rank: tl.tensor,
    RANK: tl.constexpr, PRODUCT: tl.constexpr, PIECES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_TERMS: tl.constexpr, BLOCK_RANK: tl.constexpr,
) -> None:
    """``out`` holds a dense matrix for each part, which sums ``span`` terms of the product.

    The ``PIECES`` pieces of ``thin`` lie side by side, so that one product takes them all.
    """
    rank_blocks: tl.constexpr = (RANK + BLOCK_RANK - 1) // BLOCK_RANK
    block, row_blocks = tl.program_id(0) // rank_blocks, tl.cdiv(rows, BLOCK_ROWS)
    part = block // row_blocks
    row = (block % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    first_rank = tl.program_id(0) % rank_blocks * BLOCK_RANK
    column = tl.arange(0, PIECES * BLOCK_RANK)[None, :]
    rank = (first_rank + column % BLOCK_RANK).to(tl.int64)
    total = tl.zeros((BLOCK_ROWS, PIECES * BLOCK_RANK), tl.float32)
    for step in range(tl.cdiv(tl.minimum(span, terms - part * span), BLOCK_TERMS)):
        term = (part * span + step * BLOCK_TERMS + tl.arange(0, BLOCK_TERMS)).to(tl.int64)
        inside = (row < rows) & (term < terms)[None, :]
        left = tl.load(wide + row * wide_row + term[None, :] * wide_term, inside, 0.0)
        if keep is not None:
            kept = tl.load(keep + row * keep_row + term[None, :] * keep_term, inside, 0)
            left = tl.where(kept, left, tl.zeros_like(left))
        at = term[:, None] * thin_term + rank * thin_rank
        right = tl.load(thin + at, (term < terms)[:, None] & (rank < RANK), 0.0)
        if PRODUCT == "pieces":
            right = right.to(tl.float32)
            for number in tl.static_range(1, PIECES):
                right -= tl.where(column >= number * BLOCK_RANK, right.to(tl.bfloat16).to(tl.float32), 0.0)
            # Matrix instructions truncate as they add, so the long sum is not left to them.
            total += factor * tl.dot(_piece(left, 0), right.to(tl.bfloat16))
            if left.dtype != tl.bfloat16:
                total += factor * tl.dot(_piece(left, 1), right.to(tl.bfloat16))
        else:
            total = _add_product(total, left, right, PRODUCT)
    if PRODUCT == "pieces":
        total = tl.sum(total.reshape(BLOCK_ROWS, PIECES, BLOCK_RANK), 1)
    else:
        total *= factor
    rank = (first_rank + tl.arange(0, BLOCK_RANK)).to(tl.int64)[None, :]
    at = part.to(tl.int64) * rows * RANK + row * out_row + rank * out_rank
    tl.store(out + at, total, (row < rows) & (rank < RANK))


@triton.jit
def widen(
    base: tl.tensor, low: tl.tensor, thin: tl.tensor, bias: tl.tensor, keep: tl.tensor, out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, factor: tl.tensor,
    base_row: tl.tensor, base_column: tl.tensor, thin_rank: tl.tensor, thin_column: tl.tensor,
    keep_row: tl.tensor, keep_column: tl.tensor,
    RANK: tl.constexpr, PRODUCT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_RANK: tl.constexpr,
) -> None:
    """``low``, ``bias`` and ``out`` are dense."""
    across = tl.cdiv(columns, BLOCK_COLUMNS)
    row = (tl.program_id(0) // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < columns)
    start = tl.load(base + row * base_row + column * base_column, inside)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, RANK, BLOCK_RANK):
        rank = (first + tl.arange(0, BLOCK_RANK)).to(tl.int64)
        left = tl.load(low + row * RANK + rank[None, :], (row < rows) & (rank < RANK)[None, :], 0.0)
        at = rank[:, None] * thin_rank + column * thin_column
        right = tl.load(thin + at, (rank < RANK)[:, None] & (column < columns), 0.0)
        total = _add_product(total, left, right, PRODUCT)
    if bias is not None:
        total += tl.load(bias + column, column < columns).to(tl.float32)
    if keep is not None:
        total = tl.where(tl.load(keep + row * keep_row + column * keep_column, inside), total, 0.0)
    tl.store(out + row * columns + column, (start.to(tl.float32) + factor * total).to(start.dtype), inside)

"""The Triton RoPE kernel: every form, forward and backward.

A program takes a [tokens, heads, channels] tile of each tensor. It reads and writes every element
once, so its ceiling is a device copy. All addresses are 64-bit and all arithmetic is fp32.
"""

# fmt: off

import triton
import triton.language as tl

# Specialising on these would compile a new kernel whenever a length changes its divisibility.
_VARYING = [
    *("tokens", "batch", "length", "table_length", "sequences", "cp_rank"),
    *(f"{tensor}_{axis}" for tensor in ("x", "x_out", "y", "y_out") for axis in "bsh"),
    *("cos_row", "cos_position", "sin_row", "sin_position"),
]


@triton.jit
def _load_pairs(
    rows: tl.tensor,
    step: tl.tensor,
    mask: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        # One wide load is split in registers, since loads of every other channel would not vectorise.
        channel = tl.arange(0, 2 * BLOCK_PAIRS)[None, None, :]
        both = tl.load(rows + channel.to(tl.int64) * step, mask & (channel < 2 * PAIRS))
        a, b = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], BLOCK_PAIRS, 2)))
    else:
        pair = tl.arange(0, BLOCK_PAIRS)[None, None, :]
        a = tl.load(rows + pair.to(tl.int64) * step, mask & (pair < PAIRS))
        b = tl.load(rows + (pair + PAIRS).to(tl.int64) * step, mask & (pair < PAIRS))
    return a, b


@triton.jit
def _load_table(
    rows: tl.tensor,
    step: tl.tensor,
    mask: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if PER_PAIR:
        pair = tl.arange(0, BLOCK_PAIRS)[None, None, :]
        a = tl.load(rows + pair.to(tl.int64) * step, mask & (pair < PAIRS))
        b = a
    else:
        a, b = _load_pairs(rows, step, mask, PAIRS, BLOCK_PAIRS, INTERLEAVED)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _store_rotated(
    rows: tl.tensor,
    step: tl.tensor,
    mask: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    cos_a: tl.tensor,
    cos_b: tl.tensor,
    sin_a: tl.tensor,
    sin_b: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    new_a = (a.to(tl.float32) * cos_a - b.to(tl.float32) * sin_a).to(rows.dtype.element_ty)
    new_b = (b.to(tl.float32) * cos_b + a.to(tl.float32) * sin_b).to(rows.dtype.element_ty)
    if INTERLEAVED:
        channel = tl.arange(0, 2 * BLOCK_PAIRS)[None, None, :]
        both = tl.reshape(tl.join(new_a, new_b), (a.shape[0], a.shape[1], 2 * BLOCK_PAIRS))
        tl.store(rows + channel.to(tl.int64) * step, both, mask & (channel < 2 * PAIRS))
    else:
        pair = tl.arange(0, BLOCK_PAIRS)[None, None, :]
        tl.store(rows + pair.to(tl.int64) * step, new_a, mask & (pair < PAIRS))
        tl.store(rows + (pair + PAIRS).to(tl.int64) * step, new_b, mask & (pair < PAIRS))


@triton.jit
def _copy_channels(
    rows: tl.tensor,
    step: tl.tensor,
    out_rows: tl.tensor,
    out_step: tl.tensor,
    mask: tl.tensor,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.arange(0, BLOCK)[None, None, :]
    channel = (index + START).to(tl.int64)
    values = tl.load(rows + channel * step, mask & (index < COUNT))
    tl.store(out_rows + channel * out_step, values.to(out_rows.dtype.element_ty), mask & (index < COUNT))


@triton.jit
def _find_sequence(
    token: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, CP_SIZE: tl.constexpr
) -> tl.tensor:
    """Finds the last sequence that starts at or before each token.

    A 32-way search: bisection's longer chain of dependent loads made 2048 sequences 14% slower than 8.
    """
    low = tl.zeros_like(token)
    span = sequences
    while span > 1:
        step = (span + 31) // 32
        probe = low + tl.arange(0, 32)[None, None, :] * step
        exists = probe < sequences
        has_started = exists & (tl.load(cu_seqlens + probe, exists) // CP_SIZE <= token)
        low += tl.maximum(tl.sum(has_started.to(tl.int32), 2, keep_dims=True) - 1, 0) * step
        span = step
    return low


@triton.jit(do_not_specialize=_VARYING)
def rope_kernel(
    x: tl.tensor, x_out: tl.tensor, y: tl.tensor, y_out: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, cu_seqlens: tl.tensor, offsets: tl.tensor,
    tokens: tl.tensor, batch: tl.tensor, length: tl.tensor,
    table_length: tl.tensor, sequences: tl.tensor, cp_rank: tl.tensor,
    # Strides of batch, sequence and head count in units of ALIGN elements. Those of channels do not.
    x_b: tl.tensor, x_s: tl.tensor, x_h: tl.tensor, x_d: tl.tensor,
    x_out_b: tl.tensor, x_out_s: tl.tensor, x_out_h: tl.tensor, x_out_d: tl.tensor,
    y_b: tl.tensor, y_s: tl.tensor, y_h: tl.tensor, y_d: tl.tensor,
    y_out_b: tl.tensor, y_out_s: tl.tensor, y_out_h: tl.tensor, y_out_d: tl.tensor,
    cos_row: tl.tensor, cos_position: tl.tensor, cos_d: tl.tensor,
    sin_row: tl.tensor, sin_position: tl.tensor, sin_d: tl.tensor, scale: tl.tensor,
    ALIGN: tl.constexpr, TABLE_ALIGN: tl.constexpr, X_HEADS: tl.constexpr, Y_HEADS: tl.constexpr,
    PAIRS: tl.constexpr, COPIED: tl.constexpr, TRAILING: tl.constexpr,
    INTERLEAVED: tl.constexpr, INTERLEAVED_OUT: tl.constexpr, TABLES_INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr, ANGLES: tl.constexpr, REVERSE: tl.constexpr, TRANSPOSED: tl.constexpr,
    PACKED: tl.constexpr, OFFSETS: tl.constexpr, CP_SIZE: tl.constexpr, BATCH_INNER: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, HEAD_BLOCKS: tl.constexpr, BLOCK_X: tl.constexpr, BLOCK_Y: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_COPIED: tl.constexpr, SCALED: tl.constexpr,
) -> None:
    head_block = tl.program_id(0) % HEAD_BLOCKS
    token = tl.program_id(0) // HEAD_BLOCKS * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None, None]
    live = token < tokens
    if PACKED:
        row, index = tl.zeros_like(token), token
    elif BATCH_INNER:
        row, index = token % batch, token // batch
    else:
        row, index = token // length, token % length
    row, index = row.to(tl.int64), index.to(tl.int64)
    first_rotated = tl.full((), COPIED if TRAILING else 0, tl.int64)

    # The tensors are requested first, so that finding positions hides behind their latency.
    head = (head_block * BLOCK_X + tl.arange(0, BLOCK_X))[None, :, None]
    x_mask = live & (head < X_HEADS)
    x += (row * x_b + index * x_s + head.to(tl.int64) * x_h) * ALIGN
    x_out += (row * x_out_b + index * x_out_s + head.to(tl.int64) * x_out_h) * ALIGN
    xa, xb = _load_pairs(x + first_rotated * x_d, x_d, x_mask, PAIRS, BLOCK_PAIRS, INTERLEAVED)
    if Y_HEADS > 0:
        y_head = (head_block * BLOCK_Y + tl.arange(0, BLOCK_Y))[None, :, None]
        y_mask = live & (y_head < Y_HEADS)
        y += (row * y_b + index * y_s + y_head.to(tl.int64) * y_h) * ALIGN
        y_out += (row * y_out_b + index * y_out_s + y_head.to(tl.int64) * y_out_h) * ALIGN
        ya, yb = _load_pairs(y + first_rotated * y_d, y_d, y_mask, PAIRS, BLOCK_PAIRS, INTERLEAVED)

    if PACKED:
        sequence = _find_sequence(token, cu_seqlens, sequences, CP_SIZE)
        start = tl.load(cu_seqlens + sequence) // CP_SIZE
        sequence_length = tl.load(cu_seqlens + sequence + 1) // CP_SIZE - start
        position = index - start
        in_a_sequence = (position >= 0) & (position < sequence_length)
    else:
        sequence, sequence_length, position = row, length, index
    if CP_SIZE > 1:
        chunk = sequence_length // 2
        position += chunk * tl.where(position < chunk, cp_rank, 2 * CP_SIZE - cp_rank - 2)
    if OFFSETS:
        position += tl.load(offsets + sequence, live, other=0)
    in_table = live & (position >= 0) & (position < table_length)

    cos += (row * cos_row + position * cos_position) * TABLE_ALIGN
    cos_a, cos_b = _load_table(cos, cos_d, in_table, PAIRS, BLOCK_PAIRS, TABLES_INTERLEAVED, PER_PAIR)
    if ANGLES:
        sin_a, sin_b = tl.sin(cos_a), tl.sin(cos_b)
        cos_a, cos_b = tl.cos(cos_a), tl.cos(cos_b)
    else:
        sin += (row * sin_row + position * sin_position) * TABLE_ALIGN
        sin_a, sin_b = _load_table(sin, sin_d, in_table, PAIRS, BLOCK_PAIRS, TABLES_INTERLEAVED, PER_PAIR)
    if SCALED:
        cos_a, cos_b, sin_a, sin_b = cos_a * scale, cos_b * scale, sin_a * scale, sin_b * scale
    if PACKED or OFFSETS:
        # Only the device knows these positions. One outside the table must not pass for a result.
        cos_a, cos_b = tl.where(in_table, cos_a, float("nan")), tl.where(in_table, cos_b, float("nan"))
    if PACKED:
        cos_a, cos_b = tl.where(in_a_sequence, cos_a, 1.0), tl.where(in_a_sequence, cos_b, 1.0)
        sin_a, sin_b = tl.where(in_a_sequence, sin_a, 0.0), tl.where(in_a_sequence, sin_b, 0.0)
    if TRANSPOSED:
        sin_a, sin_b = sin_b, sin_a
    if TRANSPOSED != REVERSE:
        sin_a, sin_b = -sin_a, -sin_b

    first_copied: tl.constexpr = 0 if TRAILING else 2 * PAIRS
    _store_rotated(
        x_out + first_rotated * x_out_d, x_out_d, x_mask, xa, xb, cos_a, cos_b, sin_a, sin_b,
        PAIRS, BLOCK_PAIRS, INTERLEAVED_OUT,
    )
    if COPIED > 0:
        _copy_channels(x, x_d, x_out, x_out_d, x_mask, first_copied, COPIED, BLOCK_COPIED)
    if Y_HEADS > 0:
        _store_rotated(
            y_out + first_rotated * y_out_d, y_out_d, y_mask, ya, yb, cos_a, cos_b, sin_a, sin_b,
            PAIRS, BLOCK_PAIRS, INTERLEAVED_OUT,
        )
        if COPIED > 0:
            _copy_channels(y, y_d, y_out, y_out_d, y_mask, first_copied, COPIED, BLOCK_COPIED)

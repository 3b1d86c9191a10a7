"""The kernels that only a replayed step uses, where their launches cost no Python."""

# fmt: off

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def one_row_product(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, row_stride: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Reading the weight is all the work, so many small programs each stream a few of its rows."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    # A spare row reads the last one again, which needs no mask.
    starts = weight + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * row_stride
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in tl.static_range(0, WIDTH, BLOCK_COLUMNS):
        column = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
        terms = tl.load(starts + column, column < WIDTH, 0.0).to(tl.float32)
        sums += terms * tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + row, row < rows).to(tl.float32)
    tl.store(out + row, total, row < rows)


@triton.jit
def _put(
    cache: tl.tensor, new: tl.tensor, slot: tl.tensor, slots: tl.tensor, heads: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, channel_stride: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    pair, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    start = new + pair // heads * batch_stride + pair % heads * head_stride
    entry = tl.load(start + channel.to(tl.int64) * channel_stride, channel < SIZE)
    tl.store(cache + (pair * slots + slot) * SIZE + channel, entry, channel < SIZE)


@triton.jit(do_not_specialize=["slots", "heads"])
def append_to_cache(
    keys: tl.tensor, values: tl.tensor, key: tl.tensor, value: tl.tensor, slot: tl.tensor,
    slots: tl.tensor, heads: tl.tensor,
    key_batch: tl.tensor, key_head: tl.tensor, key_channel: tl.tensor,
    value_batch: tl.tensor, value_head: tl.tensor, value_channel: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    place = tl.load(slot)
    _put(keys, key, place, slots, heads, key_batch, key_head, key_channel, KEY_SIZE, BLOCK)
    _put(values, value, place, slots, heads, value_batch, value_head, value_channel, VALUE_SIZE, BLOCK)

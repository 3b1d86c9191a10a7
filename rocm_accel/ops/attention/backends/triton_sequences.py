"""The Triton kernel that turns the bounds of sequences into a table of ranges, without leaving the device."""

# fmt: off

import triton
import triton.language as tl


@triton.jit
def _count_faults(
    bounds: tl.tensor, starts: tl.tensor, sequences: tl.tensor, tokens: tl.tensor,
    FORM: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:
    faults = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, sequences, BLOCK):
        number = tl.minimum(first + tl.arange(0, BLOCK), sequences - 1)
        length, room = tl.load(bounds + number + 1) - tl.load(bounds + number), tokens
        if FORM != "rows":
            start, stop = tl.load(starts + number), tl.load(starts + number + 1)
            room = tl.maximum(tl.minimum(stop, tokens) - start, 0)
            faults += ((start < 0) | (stop < start)).to(tl.int32)
        faults += ((length < 0) | (length > room)).to(tl.int32)
    if FORM == "dense":
        faults += ((tl.load(bounds) != 0) | (tl.load(bounds + sequences) != tokens)).to(tl.int32)
    return tl.sum(faults)


@triton.jit
def _sequence_of(starts: tl.tensor, token: tl.tensor, sequences: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """Finds the last sequence that starts at or before each token."""
    number = tl.zeros(token.shape, tl.int32)
    for level in range(levels):
        further = tl.minimum(number + (1 << (levels - 1 - level)), sequences - 1)
        number = tl.where(tl.load(starts + further) <= token, further, number)
    return number


@triton.jit(do_not_specialize=["sequences", "levels", "queries", "keys", "left", "right", "top_left"])
def sequences_kernel(
    ranges: tl.tensor, query_bounds: tl.tensor, key_bounds: tl.tensor,
    query_starts: tl.tensor, key_starts: tl.tensor,
    sequences: tl.tensor, levels: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    left: tl.tensor, right: tl.tensor, top_left: tl.tensor, FORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """If any bound is wrong, no token sees another, and all are marked."""
    length = queries + keys
    row, column = tl.program_id(0) // tl.cdiv(length, BLOCK), tl.program_id(0) % tl.cdiv(length, BLOCK)
    column = column * BLOCK + tl.arange(0, BLOCK)
    is_query = column < queries
    token = tl.where(is_query, column, column - queries)
    if FORM == "rows":
        number, query_start, key_start = row, 0, 0
    else:
        number = tl.where(
            is_query,
            _sequence_of(query_starts, token, sequences, levels),
            _sequence_of(key_starts, token, sequences, levels),
        )
        query_start, key_start = tl.load(query_starts + number), tl.load(key_starts + number)
    query_count = tl.load(query_bounds + number + 1) - tl.load(query_bounds + number)
    key_count = tl.load(key_bounds + number + 1) - tl.load(key_bounds + number)

    place = token - tl.where(is_query, query_start, key_start)
    shift = tl.where(top_left != 0, 0, key_count - query_count)
    others = tl.where(is_query, key_count, query_count)
    other_start = tl.where(is_query, key_start, query_start)
    first = tl.maximum(place + tl.where(is_query, shift - left, -shift - right), 0)
    end = tl.minimum(place + tl.where(is_query, shift + right, left - shift) + 1, others)
    faults = _count_faults(query_bounds, query_starts, sequences, queries, FORM, BLOCK)
    faults += _count_faults(key_bounds, key_starts, sequences, keys, FORM, BLOCK)
    sees = (place >= 0) & (place < tl.where(is_query, query_count, key_count)) & (first < end) & (faults == 0)

    ranges += row.to(tl.int64) * length * 4 + column
    tl.store(ranges, tl.where(sees, other_start + first, tl.where(faults == 0, 0, -1)), column < length)
    tl.store(ranges + length, tl.where(sees, other_start + end, 0), column < length)
    tl.store(ranges + 2 * length, tl.where(sees, number, -1), column < length)
    tl.store(ranges + 3 * length, tl.zeros((BLOCK,), tl.int32), column < length)

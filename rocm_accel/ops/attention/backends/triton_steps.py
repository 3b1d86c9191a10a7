"""What the Triton kernels of both passes share.

A program owns a block of rows, and steps through the columns that they see. The rows are queries and the
columns keys, or the other way round for the gradients of keys and values. Steps outside every row's range are
skipped, and only those at the edges of the ranges compute a mask. A block that holds several
documents takes them one by one, since a weight of zero would not keep one's infinity from the others.

Channels are contiguous. Other strides come divided by ``ALIGN``, which lets the compiler widen accesses. No
kernel is specialised on a size, so the one that was vetted on a short call is the one that runs a long call.
"""

# fmt: off

import triton
import triton.language as tl

from rocm_accel.libraries.triton_runtime import is_interpreted

LOG2_E = tl.constexpr(1.4426950408889634)
#: This is below every score. Unlike minus infinity, it can be subtracted from itself.
LOWEST = tl.constexpr(-1.0e38)
#: This many key heads take turns. Each of a GPU's eight dies then keeps to the same few, which stay in cache.
_SECTION = tl.constexpr(16)


def varying(*tensors: str) -> list[str]:
    strides = [f"{tensor}_{axis}" for tensor in tensors for axis in ("batch", "token", "head")]
    sizes = ["batches", "queries", "keys", "key_heads", "group", "earliest", "latest"]
    return [*strides, "ranges_batch", *sizes]


@triton.jit
def _bare_condition(is_met: tl.tensor, disable_licm: tl.constexpr) -> tl.tensor:
    return is_met


#: What the compiler hoists out of the loop over documents fills AMD's registers. Old Tritons cannot be told.
condition = _bare_condition if is_interpreted() else getattr(tl, "condition", _bare_condition)


@triton.jit
def place(
    program: tl.tensor, blocks: tl.tensor, batches: tl.tensor, key_heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives a program's block of rows, its batch row and its key head."""
    first = program // (blocks * _SECTION) * _SECTION
    within, members = program - first * blocks, tl.minimum(batches * key_heads - first, _SECTION)
    member = first + within % members
    return within // members, (member // key_heads).to(tl.int64), (member % key_heads).to(tl.int64)


@triton.jit
def advanced(tensor: tl.tensor, offset: tl.tensor, RANGED: tl.constexpr) -> tl.tensor:
    """Moves a pointer that is read or written once for each document.

    Going through an integer keeps AMD's compiler from giving it a buffer, which would hold four scalar
    registers throughout the loop over documents.
    """
    if RANGED:
        size: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
        tensor = (tensor.to(tl.int64) + offset * size).to(tensor.dtype)
    else:
        tensor += offset
    return tensor


@triton.jit
def next_document(
    ranges: tl.tensor, length: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, group: tl.tensor,
    M: tl.constexpr, RANGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Gives the first label among these rows, and the first row that has another. Padding joins any."""
    label = 0
    if RANGED:
        row, labels = first_row + tl.arange(0, M), ranges + 2 * length
        row_label = tl.load(labels + row // group, row < end_row, -1)
        label = tl.load(labels + tl.min(tl.where(row_label >= 0, row, end_row - 1)) // group)
        end_row = tl.min(tl.where((row_label >= 0) & (row_label != label), row, end_row))
    return label, end_row


@triton.jit
def reach(
    ranges: tl.tensor, length: tl.tensor, token: tl.tensor, first_token: tl.tensor, last_token: tl.tensor,
    earliest: tl.tensor, latest: tl.tensor, columns: tl.tensor, RANGED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Gives each row's first and end column, then the span that any row sees, and the span that all see.

    Without a table of ranges, a token sees from ``earliest`` up to before ``latest``, counted from itself.
    """
    if RANGED:
        first, end = tl.load(ranges + token), tl.load(ranges + length + token)
        label, has_gaps = tl.load(ranges + 2 * length + token), tl.load(ranges + 3 * length + token)
        sees = (first < end) & (label >= 0)
        low, high = tl.min(tl.where(sees, first, columns)), tl.max(tl.where(sees, end, 0))
        shared_low, shared_high = tl.max(first), tl.min(tl.where(sees & (has_gaps == 0), end, 0))
        end = tl.where(sees, end, first)
    else:
        first = tl.maximum(token + earliest, 0)
        end = tl.maximum(tl.minimum(token + latest, columns), first)
        low, high = tl.maximum(first_token + earliest, 0), tl.minimum(last_token + latest, columns)
        shared_low, shared_high = last_token + earliest, tl.minimum(first_token + latest, columns)
    return first, end, low, high, shared_low, shared_high


@triton.jit
def count_steps(
    low: tl.tensor, high: tl.tensor, shared_low: tl.tensor, shared_high: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives the masked steps at the start, the unmasked ones after them, and the masked ones in all."""
    leading = tl.cdiv(tl.maximum(shared_low - low, 0), N)
    plain = tl.maximum(tl.maximum(tl.minimum(shared_high, high) - low, 0) // N - leading, 0)
    return leading, plain, tl.cdiv(tl.maximum(high - low, 0), N) - plain


@triton.jit
def step_start(
    step: tl.tensor, low: tl.tensor, leading: tl.tensor, plain: tl.tensor,
    N: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:
    if MASKED:
        step += tl.where(step < leading, 0, plain)
    else:
        step += leading
    return low + step * N


@triton.jit
def readable(
    labels: tl.tensor, label: tl.tensor, column: tl.tensor, high: tl.tensor,
    RANGED: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:
    """Says which columns belong to the document. Padding and other documents may hold NaN."""
    is_read = column < high
    if RANGED and MASKED:
        is_read = tl.load(labels + column, is_read, -1) == label
    return is_read


@triton.jit
def hidden_as(
    blank: tl.tensor, tile: tl.tensor, column: tl.tensor, is_read: tl.tensor, first: tl.tensor,
    end: tl.tensor, RANGED: tl.constexpr,
) -> tl.tensor:
    if RANGED:
        column = tl.where(is_read, column, -1)
    # Without a sign, one comparison tests both ends of a range.
    is_inside = (column[None, :] - first[:, None]).to(tl.uint32) < (end - first).to(tl.uint32)[:, None]
    return tl.where(is_inside, tile, blank)


@triton.jit
def step_tokens(
    tensor: tl.tensor, start: tl.tensor, stride: tl.tensor, N: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    """Points at a step's tokens. Only the distance to the first takes 64 bits."""
    return tensor + start.to(tl.int64) * stride * ALIGN + tl.arange(0, N) * stride * ALIGN


@triton.jit
def load(
    tokens: tl.tensor, is_read: tl.tensor, start: tl.tensor,
    BLOCK: tl.constexpr, SIZE: tl.constexpr, MASKED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Loads ``BLOCK`` of the ``SIZE`` channels at each pointer, with zeros for the rest."""
    channel = start + tl.arange(0, BLOCK)
    if TRANSPOSED:
        tokens, is_read, channel = tokens[None, :], is_read[None, :], channel[:, None]
    else:
        tokens, is_read, channel = tokens[:, None], is_read[:, None], channel[None, :]
    if SIZE % BLOCK != 0:
        tile = tl.load(tokens + channel, is_read & (channel < SIZE) if MASKED else channel < SIZE, 0.0)
    elif MASKED:
        tile = tl.load(tokens + channel, is_read, 0.0)
    else:
        tile = tl.load(tokens + channel)
    return tile


@triton.jit
def store(
    tokens: tl.tensor, tile: tl.tensor, is_written: tl.tensor, start: tl.tensor, SIZE: tl.constexpr
) -> None:
    channel = (start + tl.arange(0, tile.shape[1]))[None, :]
    is_written = is_written[:, None] & (channel < SIZE)
    tl.store(tokens[:, None] + channel, tile.to(tokens.dtype.element_ty), is_written)


@triton.jit
def product(
    held: tl.tensor, rows: tl.tensor, columns: tl.tensor, is_read: tl.tensor,
    K: tl.constexpr, SIZE: tl.constexpr, MASKED: tl.constexpr, RELOADS: tl.constexpr,
) -> tl.tensor:
    """Multiplies rows by columns. ``held`` has the rows' first channels, and is used if those are all.

    ``RELOADS`` reads the columns transposed. Otherwise the compiler shares the load with their other product.
    """
    if K < SIZE:
        total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
        for start in range(0, SIZE, K):
            left = load(rows, tl.full(rows.shape, 1, tl.int1), start, K, SIZE, False, False)
            total = tl.dot(left, load(columns, is_read, start, K, SIZE, MASKED, True), total)
    elif RELOADS:
        total = tl.dot(held, load(columns, is_read, 0, K, SIZE, MASKED, True))
    else:
        total = tl.dot(held, tl.trans(load(columns, is_read, 0, K, SIZE, MASKED, False)))
    return total


@triton.jit
def squashed(raw: tl.tensor, inner_scale: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    """Times the kernel's ``outer_scale``, this gives the scores as powers of two."""
    if CAPPED:
        # This is tanh, with no division and no comparison, both of which take scalar registers on AMD.
        x = raw * inner_scale
        root, cubic = tl.rsqrt(tl.exp2(x * (2 * LOG2_E)) + 1.0), x * (1.0 - x * x * (1 / 3))
        # Near zero the difference loses digits, but there Taylor's first two sums enclose it tightly.
        raw = tl.minimum(tl.maximum(1.0 - 2.0 * root * root, tl.minimum(x, cubic)), tl.maximum(x, cubic))
    return raw

"""The forward pass of flash attention in Triton.

A block's rows are the query heads of one group, token by token. So they share each load of the keys, and a
block covers few tokens, which wastes little at the edges of a mask.
"""

# fmt: off

import triton
import triton.language as tl

from rocm_accel.ops.attention.backends.triton_steps import (
    LOG2_E,
    LOWEST,
    advanced,
    condition,
    count_steps,
    hidden_as,
    load,
    next_document,
    place,
    product,
    reach,
    readable,
    squashed,
    step_start,
    step_tokens,
    store,
    varying,
)


@triton.jit(do_not_specialize=[*varying("query", "key", "value"), "has_sinks", "splits"])
def forward_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, ranges: tl.tensor, sinks: tl.tensor,
    out: tl.tensor, lse: tl.tensor, partial: tl.tensor,
    query_batch: tl.tensor, query_token: tl.tensor, query_head: tl.tensor,
    key_batch: tl.tensor, key_token: tl.tensor, key_head: tl.tensor,
    value_batch: tl.tensor, value_token: tl.tensor, value_head: tl.tensor,
    ranges_batch: tl.tensor, batches: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, earliest: tl.tensor, latest: tl.tensor,
    inner_scale: tl.tensor, outer_scale: tl.tensor, has_sinks: tl.tensor, splits: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ALIGN: tl.constexpr,
    RANGED: tl.constexpr, CAPPED: tl.constexpr, RELOADS: tl.constexpr, SPLITS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, KEY_K: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
) -> None:
    """With several ``splits``, each takes a share of the keys, and leaves ``merge_kernel`` its part."""
    program, channel, split = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * WIDTH, 0
    if SPLITS:
        program, split = program // splits, program % splits
    rows = queries * group
    blocks = tl.cdiv(rows, M)
    block, batch, shared_head = place(program, blocks, batches, key_heads)
    # Under a causal mask the last blocks are the longest, so they start first.
    first_row, is_unfinished = (blocks - 1 - block) * M, True
    block_end, labels = tl.minimum(first_row + M, rows), 0
    if RANGED:
        ranges = advanced(ranges, batch * ranges_batch, RANGED)
        labels = ranges + 2 * (queries + keys) + queries
    key += (batch * key_batch + shared_head * key_head) * ALIGN
    value += (batch * value_batch + shared_head * value_head) * ALIGN
    heads, first_head = key_heads * group, shared_head * group
    query += (batch * query_batch + first_head * query_head) * ALIGN
    first_result = batch * queries * heads + first_head
    out, sinks = out + first_result * VALUE_SIZE, advanced(sinks, first_head, RANGED)
    lse = advanced(lse, (batch * heads + first_head) * queries, RANGED)
    statistics = partial + (batches * heads).to(tl.int64) * queries * splits * VALUE_SIZE
    statistics += first_result * splits + split
    partial += (first_result * splits + split) * VALUE_SIZE

    while condition(is_unfinished, disable_licm=True):
        label, end_row = next_document(ranges, queries + keys, first_row, block_end, group, M, RANGED)
        is_real = first_row + tl.arange(0, M) < end_row
        row = tl.minimum(first_row + tl.arange(0, M), end_row - 1)
        token, member = row // group, (row % group).to(tl.int64)
        first, end, low, high, shared_low, shared_high = reach(
            ranges, queries + keys, token, first_row // group, (end_row - 1) // group,
            earliest, latest, keys, RANGED,
        )
        if SPLITS:
            # The keys in use are shared out, and not the whole of a partly filled cache.
            share = tl.cdiv(tl.maximum(high - low, 0), splits * N) * N
            low += split * share
            high = tl.minimum(high, low + share)
        leading, plain, masked = count_steps(low, high, shared_low, shared_high, N)

        its_query = query + (token.to(tl.int64) * query_token + member * query_head) * ALIGN
        held = load(its_query, is_real, 0, KEY_K, KEY_SIZE, False, False)
        # The softmax starts with the sink. The lowest vanishes beside any key, and gives zeros without one.
        sink = tl.load(sinks + member, is_real & (has_sinks != 0) & (split == 0), LOWEST)
        highest = tl.where(tl.abs(sink) > -LOWEST, tl.where(sink < 0, LOWEST, -LOWEST), sink) * LOG2_E
        mass, total, lane = tl.full((M,), 1.0, tl.float32), tl.zeros((M, WIDTH), tl.float32), tl.arange(0, N)

        for MASKED in tl.static_range(2):
            for step in range(masked if MASKED else plain):
                start = step_start(step, low, leading, plain, N, MASKED)
                is_read = readable(labels, label, start + lane, high, RANGED, MASKED)
                step_keys = step_tokens(key, start, key_token, N, ALIGN)
                step_values = step_tokens(value, start, value_token, N, ALIGN)
                scores = product(held, its_query, step_keys, is_read, KEY_K, KEY_SIZE, MASKED, RELOADS)
                scores = squashed(scores, inner_scale, CAPPED)
                if MASKED:
                    scores = hidden_as(-float("inf"), scores, start + lane, is_read, first, end, RANGED)
                higher = tl.maximum(highest, tl.max(scores, 1) * outer_scale)
                weights, decay = tl.exp2(scores * outer_scale - higher[:, None]), tl.exp2(highest - higher)
                highest, mass = higher, mass * decay + tl.sum(weights, 1)
                values = load(step_values, is_read, channel, WIDTH, VALUE_SIZE, MASKED, False)
                total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])

        if RANGED:
            # This marks lengths that make no sense, which nobody has waited to check.
            mass = tl.where(first < 0, float("nan"), mass)
        total, statistic = total * (1.0 / mass)[:, None], (highest + tl.log2(mass)) / LOG2_E
        is_first_part = is_real & (channel == 0)
        result_row = token.to(tl.int64) * heads + member
        if SPLITS and splits > 1:
            store(partial + result_row * splits * VALUE_SIZE, total, is_real, channel, VALUE_SIZE)
            tl.store(statistics + result_row * splits, statistic, is_first_part)
        else:
            store(out + result_row * VALUE_SIZE, total, is_real, channel, VALUE_SIZE)
            tl.store(lse + member * queries + token, statistic, is_first_part)
        first_row, is_unfinished = end_row, end_row < block_end if RANGED else False


@triton.jit(do_not_specialize=["queries", "heads", "splits"])
def merge_kernel(
    partial: tl.tensor, out: tl.tensor, lse: tl.tensor,
    queries: tl.tensor, heads: tl.tensor, splits: tl.tensor,
    VALUE_SIZE: tl.constexpr, BLOCK: tl.constexpr, MOST_SPLITS: tl.constexpr,
) -> None:
    """Weighs one row's partial results by their log-sum-exps, which follow all of the results."""
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS)
    statistics = partial + tl.num_programs(0).to(tl.int64) * splits * VALUE_SIZE
    statistic = tl.load(statistics + row * splits + split, split < splits, -float("inf"))
    highest = tl.max(statistic)
    weights = tl.exp(statistic - highest)
    mass = tl.sum(weights)
    parts = partial + (row * splits + split) * VALUE_SIZE
    for start in range(0, VALUE_SIZE, BLOCK):
        terms = load(parts, split < splits, start, BLOCK, VALUE_SIZE, True, False) * weights[:, None]
        channel, total = start + tl.arange(0, BLOCK), tl.sum(terms, 0) / mass
        tl.store(out + row * VALUE_SIZE + channel, total.to(out.dtype.element_ty), channel < VALUE_SIZE)
    batch, token, head = row // heads // queries, row // heads % queries, row % heads
    tl.store(lse + (batch * heads + head) * queries + token, highest + tl.log(mass))

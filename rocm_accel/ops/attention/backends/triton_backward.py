"""The backward pass of flash attention in Triton.

One kernel owns queries and the other keys, and each computes the weights again. No sum is atomic, so every
run gives the same bits. A weight's slope is the gradient with respect to it.
"""

# fmt: off

import triton
import triton.language as tl

from rocm_accel.ops.attention.backends.triton_steps import (
    LOG2_E,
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


@triton.jit(do_not_specialize=varying("query", "key", "value", "grad", "out"))
def query_gradient_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, ranges: tl.tensor, grad: tl.tensor, out: tl.tensor,
    lse: tl.tensor, alignments: tl.tensor, grad_query: tl.tensor,
    query_batch: tl.tensor, query_token: tl.tensor, query_head: tl.tensor,
    key_batch: tl.tensor, key_token: tl.tensor, key_head: tl.tensor,
    value_batch: tl.tensor, value_token: tl.tensor, value_head: tl.tensor,
    grad_batch: tl.tensor, grad_token: tl.tensor, grad_head: tl.tensor,
    out_batch: tl.tensor, out_token: tl.tensor, out_head: tl.tensor,
    ranges_batch: tl.tensor, batches: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, earliest: tl.tensor, latest: tl.tensor,
    inner_scale: tl.tensor, outer_scale: tl.tensor, scale: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ALIGN: tl.constexpr,
    RANGED: tl.constexpr, CAPPED: tl.constexpr, RELOADS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, KEY_K: tl.constexpr, VALUE_K: tl.constexpr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr,
) -> None:
    """It also writes ``alignments``, each output's product with its gradient, for ``key_gradient_kernel``."""
    channel = 0
    if PARTS > 1:
        channel = tl.program_id(0) % PARTS * WIDTH
    rows = queries * group
    blocks = tl.cdiv(rows, M)
    block, batch, shared_head = place(tl.program_id(0) // PARTS, blocks, batches, key_heads)
    first_row, is_unfinished = (blocks - 1 - block) * M, True
    block_end, labels = tl.minimum(first_row + M, rows), 0
    if RANGED:
        ranges = advanced(ranges, batch * ranges_batch, RANGED)
        labels = ranges + 2 * (queries + keys) + queries
    key += (batch * key_batch + shared_head * key_head) * ALIGN
    value += (batch * value_batch + shared_head * value_head) * ALIGN
    heads, first_head = key_heads * group, shared_head * group
    query += (batch * query_batch + first_head * query_head) * ALIGN
    grad += (batch * grad_batch + first_head * grad_head) * ALIGN
    out += (batch * out_batch + first_head * out_head) * ALIGN
    grad_query += (batch * queries * heads + first_head) * KEY_SIZE
    first_statistic = (batch * heads + first_head) * queries
    lse, alignments = advanced(lse, first_statistic, RANGED), advanced(alignments, first_statistic, RANGED)

    while condition(is_unfinished, disable_licm=True):
        label, end_row = next_document(ranges, queries + keys, first_row, block_end, group, M, RANGED)
        is_real = first_row + tl.arange(0, M) < end_row
        row = tl.minimum(first_row + tl.arange(0, M), end_row - 1)
        token, member = row // group, (row % group).to(tl.int64)
        first, end, low, high, shared_low, shared_high = reach(
            ranges, queries + keys, token, first_row // group, (end_row - 1) // group,
            earliest, latest, keys, RANGED,
        )
        leading, plain, masked = count_steps(low, high, shared_low, shared_high, N)

        its_query = query + (token.to(tl.int64) * query_token + member * query_head) * ALIGN
        its_grad = grad + (token.to(tl.int64) * grad_token + member * grad_head) * ALIGN
        its_out = out + (token.to(tl.int64) * out_token + member * out_head) * ALIGN
        held_query = load(its_query, is_real, 0, KEY_K, KEY_SIZE, False, False)
        held_grad = load(its_grad, is_real, 0, VALUE_K, VALUE_SIZE, False, False)
        outs = load(its_out, is_real, 0, VALUE_K, VALUE_SIZE, False, False)
        alignment = tl.sum(held_grad.to(tl.float32) * outs.to(tl.float32), 1)
        for start in range(VALUE_K, VALUE_SIZE, VALUE_K):
            grads = load(its_grad, is_real, start, VALUE_K, VALUE_SIZE, False, False).to(tl.float32)
            alignment += tl.sum(grads * load(its_out, is_real, start, VALUE_K, VALUE_SIZE, False, False), 1)
        alignment = tl.where(first < end, alignment, 0.0)
        statistic_row = member * queries + token
        tl.store(alignments + statistic_row, alignment, is_real & (channel == 0))
        statistic = tl.where(first < end, tl.load(lse + statistic_row), 0.0) * LOG2_E
        total, lane = tl.zeros((M, WIDTH), tl.float32), tl.arange(0, N)

        for MASKED in tl.static_range(2):
            for step in range(masked if MASKED else plain):
                start = step_start(step, low, leading, plain, N, MASKED)
                is_read = readable(labels, label, start + lane, high, RANGED, MASKED)
                step_keys = step_tokens(key, start, key_token, N, ALIGN)
                step_values = step_tokens(value, start, value_token, N, ALIGN)
                terms = load(step_keys, is_read, channel, WIDTH, KEY_SIZE, MASKED, False)
                scores = product(held_query, its_query, step_keys, is_read, KEY_K, KEY_SIZE, MASKED, RELOADS)
                slopes = product(
                    held_grad, its_grad, step_values, is_read, VALUE_K, VALUE_SIZE, MASKED, RELOADS
                )
                scores = squashed(scores, inner_scale, CAPPED)
                weights = tl.exp2(scores * outer_scale - statistic[:, None])
                grad_scores = weights * (slopes - alignment[:, None])
                if CAPPED:
                    grad_scores *= 1.0 - scores * scores
                if MASKED:
                    grad_scores = hidden_as(0.0, grad_scores, start + lane, is_read, first, end, RANGED)
                total = tl.dot(grad_scores.to(terms.dtype), terms, total)

        result_row = token.to(tl.int64) * heads + member
        store(grad_query + result_row * KEY_SIZE, total * scale, is_real, channel, KEY_SIZE)
        first_row, is_unfinished = end_row, end_row < block_end if RANGED else False


@triton.jit(do_not_specialize=varying("query", "key", "value", "grad"))
def key_gradient_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, ranges: tl.tensor, grad: tl.tensor,
    lse: tl.tensor, alignments: tl.tensor, grad_key: tl.tensor, grad_value: tl.tensor,
    query_batch: tl.tensor, query_token: tl.tensor, query_head: tl.tensor,
    key_batch: tl.tensor, key_token: tl.tensor, key_head: tl.tensor,
    value_batch: tl.tensor, value_token: tl.tensor, value_head: tl.tensor,
    grad_batch: tl.tensor, grad_token: tl.tensor, grad_head: tl.tensor,
    ranges_batch: tl.tensor, batches: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, earliest: tl.tensor, latest: tl.tensor,
    inner_scale: tl.tensor, outer_scale: tl.tensor, scale: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ALIGN: tl.constexpr,
    RANGED: tl.constexpr, CAPPED: tl.constexpr, RELOADS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, KEY_K: tl.constexpr, VALUE_K: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, PARTS: tl.constexpr,
) -> None:
    """Gives the gradient of the keys, of the values or of both. A width of zero leaves one out."""
    channel = 0
    if PARTS > 1:
        channel = tl.program_id(0) % PARTS * (KEY_WIDTH if KEY_WIDTH > VALUE_WIDTH else VALUE_WIDTH)
    block, batch, shared_head = place(tl.program_id(0) // PARTS, tl.cdiv(keys, M), batches, key_heads)
    first_row, block_end, is_unfinished, labels = block * M, tl.minimum(block * M + M, keys), True, 0
    if RANGED:
        ranges = advanced(ranges, batch * ranges_batch + queries, RANGED)
        labels = ranges + queries + 2 * keys
    key += (batch * key_batch + shared_head * key_head) * ALIGN
    value += (batch * value_batch + shared_head * value_head) * ALIGN
    if KEY_WIDTH:
        grad_key += (batch * keys * key_heads + shared_head) * KEY_SIZE
    if VALUE_WIDTH:
        grad_value += (batch * keys * key_heads + shared_head) * VALUE_SIZE
    query += (batch * query_batch + shared_head * group * query_head) * ALIGN
    grad += (batch * grad_batch + shared_head * group * grad_head) * ALIGN
    first_statistic = (batch * key_heads + shared_head) * group * queries
    lse, alignments, lane = lse + first_statistic, alignments + first_statistic, tl.arange(0, N)

    while condition(is_unfinished, disable_licm=True):
        label, end_row = next_document(ranges, queries + keys, first_row, block_end, 1, M, RANGED)
        is_real = first_row + tl.arange(0, M) < end_row
        token = tl.minimum(first_row + tl.arange(0, M), end_row - 1)
        first, end, low, high, shared_low, shared_high = reach(
            ranges, queries + keys, token, first_row, end_row - 1, 1 - latest, 1 - earliest, queries, RANGED
        )
        leading, plain, masked = count_steps(low, high, shared_low, shared_high, N)

        its_key = key + token.to(tl.int64) * key_token * ALIGN
        its_value = value + token.to(tl.int64) * value_token * ALIGN
        held_key = load(its_key, is_real, 0, KEY_K, KEY_SIZE, False, False)
        key_total, value_total = 0.0, 0.0
        if KEY_WIDTH:
            held_value = load(its_value, is_real, 0, VALUE_K, VALUE_SIZE, False, False)
            key_total = tl.zeros((M, KEY_WIDTH), tl.float32)
        if VALUE_WIDTH:
            value_total = tl.zeros((M, VALUE_WIDTH), tl.float32)

        for MASKED in tl.static_range(2):
            # One loop runs over the steps of all of the group's heads, so that its loads never drain.
            for turn in range((masked if MASKED else plain) * group):
                step = (tl.cast(turn, tl.uint32) // group.to(tl.uint32)).to(tl.int32)
                start, member = step_start(step, low, leading, plain, N, MASKED), turn - step * group
                is_read = readable(labels, label, start + lane, high, RANGED, MASKED)
                its_query = query + member.to(tl.int64) * query_head * ALIGN
                its_grad = grad + member.to(tl.int64) * grad_head * ALIGN
                step_queries = step_tokens(its_query, start, query_token, N, ALIGN)
                step_grads = step_tokens(its_grad, start, grad_token, N, ALIGN)
                statistic_row = member * queries + start + lane
                statistic = _statistics(lse + statistic_row, is_read, MASKED) * LOG2_E
                scores = product(held_key, its_key, step_queries, is_read, KEY_K, KEY_SIZE, MASKED, RELOADS)
                if KEY_WIDTH:
                    slopes = product(
                        held_value, its_value, step_grads, is_read, VALUE_K, VALUE_SIZE, MASKED, RELOADS
                    )
                scores = squashed(scores, inner_scale, CAPPED)
                weights = tl.exp2(scores * outer_scale - statistic[None, :])
                if MASKED:
                    weights = hidden_as(0.0, weights, start + lane, is_read, first, end, RANGED)
                if VALUE_WIDTH:
                    grads = load(step_grads, is_read, channel, VALUE_WIDTH, VALUE_SIZE, MASKED, False)
                    value_total = tl.dot(weights.to(grads.dtype), grads, value_total)
                if KEY_WIDTH:
                    alignment = _statistics(alignments + statistic_row, is_read, MASKED)
                    grad_scores = weights * (slopes - alignment[None, :])
                    if CAPPED:
                        grad_scores *= 1.0 - scores * scores
                    terms = load(step_queries, is_read, channel, KEY_WIDTH, KEY_SIZE, MASKED, False)
                    key_total = tl.dot(grad_scores.to(terms.dtype), terms, key_total)

        result_row = token.to(tl.int64) * key_heads
        if KEY_WIDTH:
            key_total = tl.where((first < end)[:, None], key_total * scale, 0.0)
            store(grad_key + result_row * KEY_SIZE, key_total, is_real, channel, KEY_SIZE)
        if VALUE_WIDTH:
            store(grad_value + result_row * VALUE_SIZE, value_total, is_real, channel, VALUE_SIZE)
        first_row, is_unfinished = end_row, end_row < block_end if RANGED else False


@triton.jit
def _statistics(pointers: tl.tensor, is_read: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, is_read, 0.0) if MASKED else tl.load(pointers)

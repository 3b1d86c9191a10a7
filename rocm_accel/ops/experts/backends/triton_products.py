"""Triton kernels that sort slots by expert and multiply each group of rows by its expert's matrix.

Group sizes stay on the device, nothing is atomic, and addresses are 64-bit. Activations are contiguous;
weights may have any strides. Sums are fp32. Sizes are arguments, not constants, so that vetting can try the
very kernel that will run on a small model.
"""

# fmt: off

import triton
import triton.language as tl

#: One die runs about this many programs at a time.
_RUN = tl.constexpr(32)


@triton.jit
def program_id(XCDS: tl.constexpr) -> tl.tensor:
    """The GPU deals programs to its dies in turn. This gives each die runs of neighbours, which share data.

    One long run for each die would leave most of them idle when the last slots are skipped.
    """
    program = tl.program_id(0)
    if XCDS > 1:
        place = program % (XCDS * _RUN)
        first = program - place
        run = tl.minimum((tl.num_programs(0) - first) // XCDS, _RUN)
        program = tl.where(place < run * XCDS, first + place % XCDS * run + place // XCDS, program)
    return program


@triton.jit
def _load_experts(index: tl.tensor, slot: tl.tensor, slots: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Skipped slots belong to the group after the last expert, and slots past the end to none."""
    expert = tl.load(index + slot, slot < slots)
    group = tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)
    return tl.where(slot < slots, group, experts + 1)


@triton.jit(do_not_specialize=["slots", "experts"])
def sort_kernel(
    index: tl.tensor, order: tl.tensor, bounds: tl.tensor, tiles: tl.tensor,
    slots: tl.tensor, experts: tl.tensor,
    TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """A stable counting sort. Each program finds the slots of one group, and needs no other's result."""
    group, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        earlier += (_load_experts(index, first + lane, slots, experts) < group).to(tl.int32)
    start = tl.sum(earlier)
    tl.store(bounds + group, start)

    end = start
    for first in range(0, slots, BLOCK):
        is_member = _load_experts(index, first + lane, slots, experts) == group
        members = is_member.to(tl.int32)
        tl.store(order + end + tl.cumsum(members, 0) - 1, first + lane, is_member)
        end += tl.sum(members)

    # Each earlier group has at most one partial tile, and no more tiles than rows. A spare tile is empty.
    first_tile = tl.minimum(start // TILE_ROWS + group, start)
    tile_count = tl.minimum(end // TILE_ROWS + group + 1, end) - first_tile
    for first in range(0, tile_count, 64):
        tile = first + tl.arange(0, 64)
        entry, is_tile = tiles + 3 * (first_tile + tile), tile < tile_count
        tl.store(entry, group, is_tile)
        tl.store(entry + 1, start + tile * TILE_ROWS, is_tile)
        tl.store(entry + 2, end, is_tile)


@triton.jit(do_not_specialize=["experts"])
def matmul_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    experts: tl.tensor, N: tl.tensor, K: tl.tensor,
    expert_stride: tl.tensor, n_stride: tl.tensor, k_stride: tl.tensor,
    TOP_K: tl.constexpr, GATHER: tl.constexpr, WHOLE_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    XCDS: tl.constexpr,
) -> None:
    """Computes ``x @ weight[expert].T + bias[expert]``, and zeros for skipped slots.

    With GATHER it reads tokens and writes sorted rows. Without, it reads sorted rows and writes slots.
    """
    program, n_blocks = program_id(XCDS), tl.cdiv(N, BLOCK_N)
    entry = tiles + 3 * (program // n_blocks)
    expert, first_row, end = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if first_row >= end:
        return
    row = first_row + tl.arange(0, BLOCK_M)
    # Rows past the group's end repeat its last, which spares the loop a mask.
    read_row = tl.minimum(row, end - 1)
    slot = tl.load(order + read_row)
    source = slot // TOP_K if GATHER else read_row
    n = program % n_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    is_column = (n < N)[None, :]

    x += source.to(tl.int64)[:, None] * K + k[None, :]
    weight += expert * expert_stride + k.to(tl.int64)[:, None] * k_stride + n.to(tl.int64)[None, :] * n_stride
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in tl.range(0, tl.where(expert < experts, K, 0), BLOCK_K, num_stages=STAGES):
        if WHOLE_K:
            a, b = tl.load(x), tl.load(weight, is_column, 0)
        else:
            is_k = first + k < K
            a, b = tl.load(x, is_k[None, :], 0), tl.load(weight, is_k[:, None] & is_column, 0)
        total = tl.dot(a, b, total, input_precision="ieee")
        x += BLOCK_K
        weight += tl.cast(k_stride, tl.int64) * BLOCK_K
    if bias is not None:
        total += tl.load(bias + expert * N + n[None, :], is_column & (expert < experts), 0).to(tl.float32)
    target = row if GATHER else slot
    out += target.to(tl.int64)[:, None] * N + n[None, :]
    tl.store(out, total.to(out.dtype.element_ty), (row < end)[:, None] & is_column)


@triton.jit
def weight_gradient_kernel(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, bounds: tl.tensor,
    M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    XCDS: tl.constexpr,
) -> None:
    """Computes ``out[expert] = left.T @ right`` over the expert's sorted rows.

    Gathering tokens in this loop would stall its pipeline. On an H100 that costs more than a sorted copy.
    """
    program, m_blocks, n_blocks = program_id(XCDS), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    expert = program // (m_blocks * n_blocks)
    m = program // n_blocks % m_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    n = program % n_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    is_m, is_n = m < M, n < N
    start, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in tl.range(start, end, BLOCK_K, num_stages=STAGES):
        row = first + tl.arange(0, BLOCK_K)
        is_row, at = row < end, row.to(tl.int64)
        # It is loaded transposed, since on AMD tl.trans goes through shared memory two bytes at a time.
        a = tl.load(left + at[None, :] * M + m[:, None], is_row[None, :] & is_m[:, None], 0)
        b = tl.load(right + at[:, None] * N + n[None, :], is_row[:, None] & is_n[None, :], 0)
        total = tl.dot(a, b, total, input_precision="ieee")
    out += (expert.to(tl.int64) * M + m[:, None]) * N + n[None, :]
    tl.store(out, total.to(out.dtype.element_ty), is_m[:, None] & is_n[None, :])

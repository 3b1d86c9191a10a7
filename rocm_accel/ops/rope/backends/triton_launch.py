"""From a call's shapes and strides to the RoPE kernel's grid and arguments.

Tiles come from a rule, not from timing, so first use costs one compilation and every rank agrees.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from rocm_accel.libraries.row_layout import power_of_two
from rocm_accel.libraries.triton_runtime import Pointers
from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall

#: A program is one wave. Several would each work out the same sines, which costs up to 2.5 x with angles.
_ELEMENTS_PER_THREAD = 32
_MAX_WARPS = 8
#: A tile that grows more than this runs out of registers.
_MOST_GROWTH = 4
#: Eight 16-bit elements fill the widest memory access.
_VECTOR = 8


class Grid(NamedTuple):
    programs: int
    warps: int
    #: The kernel's arguments after its pointers, by name.
    arguments: dict[str, float]


def pointers_of(call: RopeCall, results: tuple[Tensor, ...]) -> Pointers:
    """Gives the kernel's first arguments."""
    x, y = call.first, call.tensors()[-1]
    return x, results[0], y, results[-1], call.cos, call.sin, call.cu_seqlens, call.offsets


def describe_launch(call: RopeCall, results: tuple[Tensor, ...], wave_size: int, amd: bool) -> Grid:
    form, x = call.form, call.first
    batch_axis, length_axis, head_axis = LAYOUT_AXES[form.layout]
    batch, length = 1 if batch_axis is None else x.shape[batch_axis], x.shape[length_axis]
    x_heads = x.shape[head_axis]
    y_heads = 0 if call.second is None else call.second.shape[head_axis]
    pairs, copied = form.width // 2, x.shape[-1] - form.width

    data = {"x": x, "x_out": results[0], "y": call.tensors()[-1], "y_out": results[-1]}
    strides, align = _strides(data, dict(zip("bsh", LAYOUT_AXES[form.layout], strict=True)))
    tables = {"cos": call.cos, "sin": call.cos if call.sin is None else call.sin}
    table_strides, table_align = _strides(tables, {"row": 0 if call.cos.ndim == 3 else None, "position": -2})

    channels = 2 * power_of_two(pairs) + (power_of_two(copied) if copied else 0)
    wave_elements = wave_size * _ELEMENTS_PER_THREAD
    most_heads = max(x_heads, y_heads)
    # The largest power of two that divides the heads leaves no lane idle, if it fills a wave.
    block_heads = most_heads & -most_heads
    if block_heads * channels < wave_size * 2 * _VECTOR:
        block_heads = power_of_two(most_heads)
    # With fewer angles than lanes, Triton has each lane work out every sine it uses, and AMD's spills.
    least_tokens = max(wave_size // power_of_two(pairs), 1) if amd and call.sin is None else 1
    block_heads = min(block_heads, _power_of_two_below(wave_elements // (channels * least_tokens)))
    head_blocks = -(-most_heads // block_heads)
    block_x, block_y = (power_of_two(-(-heads // head_blocks)) for heads in (x_heads, y_heads))
    block_tokens = _power_of_two_below(wave_elements // (block_heads * channels))
    if amd and y_heads:
        # The tensor with fewer heads needs more tokens to give every lane a full vector.
        filling = wave_size * _VECTOR // (min(block_x, block_y) * power_of_two(pairs))
        block_tokens = max(block_tokens, min(filling, _MOST_GROWTH * block_tokens))
    warps = min(_power_of_two_below(channels // wave_elements), _MAX_WARPS)

    arguments = {
        "tokens": batch * length,
        "batch": batch,
        "length": length,
        "table_length": call.cos.shape[-2],
        "sequences": batch if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1,
        "cp_rank": form.cp_rank,
        **strides,
        **table_strides,
        "scale": float(form.scale),
        "SCALED": form.scale != 1,
        "ALIGN": align,
        "TABLE_ALIGN": table_align,
        "X_HEADS": x_heads,
        "Y_HEADS": y_heads,
        "PAIRS": pairs,
        "COPIED": copied,
        "TRAILING": form.trailing,
        "INTERLEAVED": form.interleaved,
        "INTERLEAVED_OUT": form.interleaved_out,
        "TABLES_INTERLEAVED": form.tables_interleaved(),
        "PER_PAIR": form.per_pair,
        "ANGLES": call.sin is None,
        "REVERSE": form.reverse,
        "TRANSPOSED": form.transposed,
        "PACKED": call.cu_seqlens is not None,
        "OFFSETS": call.offsets is not None,
        "CP_SIZE": form.cp_size,
        "BATCH_INNER": form.layout == "sbhd",
        "BLOCK_TOKENS": block_tokens,
        "HEAD_BLOCKS": head_blocks,
        "BLOCK_X": block_x,
        "BLOCK_Y": block_y,
        "BLOCK_PAIRS": power_of_two(pairs),
        "BLOCK_COPIED": power_of_two(copied),
    }
    return Grid(-(-batch * length // block_tokens) * head_blocks, warps, arguments)


def _strides(tensors: dict[str, Tensor], axes: dict[str, int | None]) -> tuple[dict[str, int], int]:
    """Divides the outer strides by their common alignment, which lets the compiler widen accesses."""
    outer = {
        f"{name}_{label}": 0 if axis is None or tensor.shape[axis] == 1 else tensor.stride(axis)
        for name, tensor in tensors.items()
        for label, axis in axes.items()
    }
    align = math.gcd(_VECTOR, *outer.values())
    channel = {f"{name}_d": tensor.stride(-1) for name, tensor in tensors.items()}
    return {name: stride // align for name, stride in outer.items()} | channel, align


def _power_of_two_below(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)

"""A RoPE call as AITER's kernels want it: [length, batch, heads, channels], and one dense table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries.offsets import MAX_OFFSET, extent
from rocm_accel.ops.rope import OP
from rocm_accel.ops.rope.call import RopeCall, RopeForm
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing.backend import Forward
from rocm_accel.running.binding import tensor_count
from rocm_accel.running.plain_gradients import on_tensors
from rocm_accel.system import devices

LACKS = OP.select(
    "offsets",
    "context parallel",
    "packed sequences with cos and sin",
    "packed sequences with a scale",
    "interleaved pairs written as halves",
    "reversed rotation",
    "a result of another dtype",
)
_TO_SBHD = {"bshd": (1, 0, 2, 3), "bhsd": (2, 0, 1, 3)}
#: It takes the outputs, the inputs, and then the tables with any bounds before them.
Kernel = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], object]


def flags(call: RopeCall) -> dict[str, int]:
    form = call.form
    return {
        "rotate_style": int(form.interleaved),
        "reuse_freqs_front_part": form.per_pair,
        "nope_first": form.trailing,
    }


def passes_angles(angles: bool, form: RopeForm) -> bool:
    """No kernel takes a scale, so it goes into tables of cosines and sines."""
    return angles and form.scale == 1


def check_call(call: RopeCall, offset_unit: int) -> Reason | None:
    if max(x.numel() for x in call.tensors()) * offset_unit > MAX_OFFSET or call.cos.numel() * 4 > MAX_OFFSET:
        return unsupported("a tensor is too large for its 32-bit offsets")
    if call.cu_seqlens is None:
        return None
    # The kernels leave stray tokens unwritten, and read on past the end of a short table.
    if devices.is_capturing(call.cos.device):
        return unsupported("the bounds of packed sequences cannot be checked during graph capture")
    bounds = tuple(call.cu_seqlens.tolist())
    if bounds[0] != 0 or bounds[-1] != call.first.shape[0]:
        return unsupported("some tokens belong to no sequence")
    if not all(0 <= stop - start <= call.cos.shape[-2] for start, stop in pairwise(bounds)):
        return unsupported("a sequence is longer than the table, or its bounds decrease")
    return None


def bind_kernel(call: RopeCall, kernel: Kernel, **needs: Any) -> Forward:
    return on_tensors(lambda call: (_rotate(call, kernel, **needs),), call, tensor_count(RopeCall))


def _rotate(
    call: RopeCall, kernel: Kernel, *, unit_stride: bool, offset_unit: int, fp32_tables: bool
) -> tuple[Tensor, ...]:
    """Runs the kernel on views of the call's tensors, and copies only what it cannot take."""

    def fits(x: Tensor) -> bool:
        return extent(x) * offset_unit <= MAX_OFFSET and (not unit_stride or x.stride(-1) == 1)

    results = tuple(map(call.allocator(), call.tensors()))
    inputs = [_arranged(call, x) for x in call.tensors()]
    inputs = [x if fits(x) else x.clone(memory_format=torch.contiguous_format) for x in inputs]
    targets = [_arranged(call, y) for y in results]
    outputs = [y if fits(y) else y.new_empty(y.shape) for y in targets]
    with torch.cuda.device(results[0].get_device()):
        kernel(outputs, inputs, _tables(call, inputs[0].shape[0], fp32_tables))
    for result, output in zip(results, outputs, strict=True):
        if output.data_ptr() != result.data_ptr():
            destination = _by_token(call, result)
            destination.copy_(output.view(destination.shape) if _is_per_row(call) else output)
    return results


def _is_per_row(call: RopeCall) -> bool:
    return call.cos.ndim == 3 and call.cos.shape[0] > 1


def _by_token(call: RopeCall, x: Tensor) -> Tensor:
    """Gives a view whose leading axes are in the order that the kernel walks them."""
    layout = call.form.layout
    if call.form.image_width:
        return x
    if layout == "thd":
        return x if call.cu_seqlens is not None else x[:, None]
    if layout == "sbhd" or (_is_per_row(call) and layout == "bshd"):
        return x
    return x.transpose(1, 2) if _is_per_row(call) else x.permute(_TO_SBHD[layout])


def _arranged(call: RopeCall, x: Tensor) -> Tensor:
    """The kernels share one table across the batch, so rows with their own become one long sequence."""
    x = _by_token(call, x)
    return x.flatten(0, 1)[:, None] if _is_per_row(call) else x


def _tables(call: RopeCall, positions: int, fp32: bool) -> list[Tensor]:
    form = call.form
    columns = form.width // 2 if form.per_pair else form.width
    tables = []
    for table in (call.cos,) if call.sin is None else (call.cos, call.sin):
        if _is_per_row(call):
            table = table[:, : positions // table.shape[0]]
            table = table.transpose(0, 1) if form.layout == "sbhd" else table
        if table.shape[-1] != columns:
            table = table[..., :columns]
        table = table.reshape(-1, 1, 1, columns).contiguous()
        tables.append(table.float() if fp32 else table)
    if form.scale != 1:
        wide = [table.float() for table in tables]
        tables = [x * form.scale for x in ((wide[0].cos(), wide[0].sin()) if call.sin is None else wide)]
    return tables if call.cu_seqlens is None else [call.cu_seqlens.int(), *tables]

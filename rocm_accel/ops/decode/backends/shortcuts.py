"""Quicker ways to do two things that every step does. Each leaves to torch what its kernel does not take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.row_layout import power_of_two
from rocm_accel.libraries.triton_runtime import Launch, Target, launch
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.running.interception import why_intercepted

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
#: In one turn of its loop, a program reads this many bytes of each row, and twice as many in all.
_ROW_BYTES = 4096
_WARPS = 4


def can_run(x: Tensor) -> bool:
    if x.dtype not in UP_TO_SINGLE or triton_runtime.is_interpreted():
        return False
    return not triton_runtime.refusals(x.device, (x.dtype,))


def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs one of torch's ops. The matrix libraries are slow to start on a linear layer with one row."""
    if op in _PRODUCTS and not kwargs:
        *biases, x, matrix = args
        width, rows = matrix.shape
        if (
            x.shape == (1, width)
            and x.stride(1) == matrix.stride(0) == 1
            and all(bias.shape == (rows,) and bias.is_contiguous() for bias in biases)
            and all((t.dtype, t.device) == (x.dtype, x.device) for t in args)
            and not why_intercepted(args)
            and matrix.numel()
            and can_run(x)
        ):
            out = x.new_empty(1, rows)
            launch(_product, (x, matrix, next(iter(biases), None), out), matrix.stride(1))
            return out
    return op(*args, **kwargs)


def _product(target: Target, x: Tensor, matrix: Tensor, bias: Any, out: Tensor, row_stride: int) -> Launch:
    (width, rows), most = matrix.shape, _ROW_BYTES // x.element_size()
    columns = min(power_of_two(width), most)
    block_rows = min(2 * most // columns, 128)
    arguments = {"rows": rows, "row_stride": row_stride, "WIDTH": width}
    arguments |= {"BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": columns}
    return Launch("triton_kernels:one_row_product", -(-rows // block_rows), _WARPS, arguments)


def append(buffers: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], slot: Tensor) -> None:
    """Writes one token's keys and values into contiguous [batch, heads, slots, channels] buffers."""
    (keys, values), (key, value) = buffers, new
    fits = all(
        x.shape == (*keys.shape[:2], 1, buffer.shape[3]) for x, buffer in zip(new, buffers, strict=True)
    )
    if fits and keys.shape[1] == values.shape[1] and keys.numel() and values.numel() and can_run(keys):
        launch(_append, (*buffers, *new, slot), key.stride(), value.stride())
    else:
        for buffer, x in zip(buffers, new, strict=True):
            buffer.index_copy_(2, slot, x)


def _append(target: Target, keys: Tensor, values: Tensor, *others: Any) -> Launch:
    batch, heads, slots, key_size = keys.shape
    arguments = {"slots": slots, "heads": heads, "KEY_SIZE": key_size, "VALUE_SIZE": values.shape[3]}
    arguments["BLOCK"] = power_of_two(max(key_size, values.shape[3]))
    for name, strides in zip(("key", "value"), others[-2:], strict=True):
        arguments |= {f"{name}_batch": strides[0], f"{name}_head": strides[1], f"{name}_channel": strides[3]}
    return Launch("triton_kernels:append_to_cache", batch * heads, 1, arguments)

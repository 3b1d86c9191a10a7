"""From a call's shapes and strides to launches of the RMSNorm kernels.

Tiles come from a rule, not from timing, so first use costs one compilation and every rank agrees.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.row_layout import describe_rows, power_of_two
from rocm_accel.libraries.triton_runtime import Launcher, Target
from rocm_accel.ops.norm import WIDEST_HEAD
from rocm_accel.ops.norm.backends.triton_kernel import norm_backward, norm_forward, sum_rows
from rocm_accel.ops.norm.call import NormCall
from rocm_accel.routing.backend import Backward, Forward, Wanted

_ROUNDINGS = {None: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
#: These were timed on an H100. They count elements and threads, so they carry over to waves of 64.
_FORWARD_TILE, _BACKWARD_TILE, _WIDEST_PAIR = 2048, 4096, 8192
_ELEMENTS_PER_THREAD = 32
#: The backward keeps this much in flight on a compute unit. More programs would only add partial sums.
_ELEMENTS_PER_UNIT = 16384
_SUM_ROWS, _SUM_COLUMNS, _SUM_THREADS = 256, 16, 256


def bind_forward(call: NormCall) -> Forward:
    x, weight, form = call
    dtype, keeps_dtype = form.out_dtype, form.out_dtype == x.dtype

    def forward(x: Tensor, weight: Tensor | None) -> tuple[Tensor]:
        # Parsing the dtype would show in the time of a small call.
        out = torch.empty_like(x) if keeps_dtype else torch.empty_like(x, dtype=dtype)
        launcher((x, weight, out))
        return (out,)

    out = torch.empty_like(x, dtype=dtype)
    arguments = _describe(call, _FORWARD_TILE, out=out)
    warps = _warps(arguments, triton_runtime.target(x.device), _ELEMENTS_PER_THREAD)
    arguments["ROUND_TO"] = _ROUNDINGS[form.round_to]
    tiles = math.ceil(arguments["rows"] / arguments["BLOCK_ROWS"])
    launcher = triton_runtime.bind(norm_forward, tiles, warps, (x, weight, out), arguments)
    return forward


def bind_backward(call: NormCall, grad: Tensor, wanted: Wanted) -> Backward:
    x, weight, _ = call
    target, out = triton_runtime.target(x.device), torch.empty_like(x)
    # A program waits for each tile before it asks for the next, so two rows at a time are a tenth faster.
    least_tile = min(max(2 * power_of_two(x.shape[-1]), _BACKWARD_TILE), _WIDEST_PAIR)
    arguments = _describe(call, least_tile, grad=grad, out=out)
    # With many short rows in a tile, their scales and addresses take registers too.
    warps = _warps(arguments, target, _ELEMENTS_PER_THREAD // (2 if x.shape[-1] <= WIDEST_HEAD else 1))
    programs = math.ceil(arguments["rows"] / arguments["BLOCK_ROWS"])
    if weight is None or not wanted[1]:
        launcher = triton_runtime.bind(
            norm_backward, programs, warps, (x, weight, grad, out, None), arguments
        )

        def backward(grad: Tensor, x: Tensor, weight: Tensor | None) -> tuple[Tensor, None]:
            out = torch.empty_like(x)
            launcher((x, weight, grad, out, None))
            return out, None

        return backward

    programs = min(programs, target.compute_units * max(_ELEMENTS_PER_UNIT // _tile(arguments), 1))
    shape, device = (programs, x.shape[-1]), x.device
    sums = torch.empty(shape, dtype=torch.float32, device=device)
    launcher = triton_runtime.bind(norm_backward, programs, warps, (x, weight, grad, out, sums), arguments)
    add_up = _bind_sum(sums, torch.empty_like(weight), target)

    def backward_with_weight(grad: Tensor, x: Tensor, weight: Any) -> tuple[Tensor, Tensor]:
        out, grad_weight = torch.empty_like(x), torch.empty_like(weight)
        sums = torch.empty(shape, dtype=torch.float32, device=device)
        launcher((x, weight, grad, out, sums))
        add_up((sums, grad_weight))
        return out, grad_weight

    return backward_with_weight


def _bind_sum(sums: Tensor, out: Tensor, target: Target) -> Launcher:
    rows, width = sums.shape
    arguments = {"rows": rows, "WIDTH": width, "BLOCK_ROWS": _SUM_ROWS, "BLOCK_COLUMNS": _SUM_COLUMNS}
    programs = math.ceil(width / _SUM_COLUMNS)
    return triton_runtime.bind(sum_rows, programs, _SUM_THREADS // target.wave_size, (sums, out), arguments)


def _describe(call: NormCall, least_tile: int, **others: Tensor) -> dict[str, Any]:
    """Gives the arguments that both directions share."""
    x, weight, form = call
    block_columns = power_of_two(x.shape[-1])
    return {
        **describe_rows(x=x, **others),
        "weight_column": 0 if weight is None else weight.stride(0),
        "eps": form.eps,
        "OFFSET": float(form.zero_centered),
        "WIDTH": x.shape[-1],
        "BLOCK_ROWS": max(least_tile // block_columns, 1),
        "BLOCK_COLUMNS": block_columns,
    }


def _tile(arguments: dict[str, Any]) -> int:
    return arguments["BLOCK_ROWS"] * arguments["BLOCK_COLUMNS"]


def _warps(arguments: dict[str, Any], target: Target, elements_per_thread: int) -> int:
    return min(_tile(arguments) // (elements_per_thread * target.wave_size), target.max_warps)

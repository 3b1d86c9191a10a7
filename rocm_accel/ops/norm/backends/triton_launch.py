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
from rocm_accel.ops.norm.backends.triton_kernel import norm_backward, norm_forward, sum_rows
from rocm_accel.ops.norm.call import NormCall
from rocm_accel.ops.rowwise import Backward, Forward

_ROUNDINGS = {None: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_FORWARD = 2048, 16
_BACKWARD = 2048, 16
_THREADS_PER_UNIT = 1024
_SUM = 256, 16, 256


def bind_forward(call: NormCall) -> Forward:
    x, weight, form = call
    dtype = form.out_dtype

    def forward(x: Tensor, weight: Tensor | None) -> tuple[Tensor, None]:
        out = torch.empty_like(x, dtype=dtype)
        launcher((x, weight, out))
        return out, None

    out = torch.empty_like(x, dtype=dtype)
    arguments, warps = _describe(call, triton_runtime.target(x.device), *_FORWARD, out=out)
    arguments["ROUND_TO"] = _ROUNDINGS[form.round_to]
    tiles = math.ceil(arguments["rows"] / arguments["BLOCK_ROWS"])
    launcher = triton_runtime.bind(norm_forward, tiles, warps, (x, weight, out), arguments)
    return forward


def bind_backward(call: NormCall, grad: Tensor, weight_learns: bool) -> Backward:
    x, weight, _ = call
    target, out = triton_runtime.target(x.device), torch.empty_like(x)
    arguments, warps = _describe(call, target, *_BACKWARD, grad=grad, out=out)
    programs = math.ceil(arguments["rows"] / arguments["BLOCK_ROWS"])
    if weight is None or not weight_learns:
        launcher = triton_runtime.bind(
            norm_backward, programs, warps, (x, weight, grad, out, None), arguments
        )

        def backward(x: Tensor, weight: Tensor | None, _: None, grad: Tensor) -> tuple[Tensor, None]:
            out = torch.empty_like(x)
            launcher((x, weight, grad, out, None))
            return out, None

        return backward

    programs = min(programs, target.compute_units * max(_THREADS_PER_UNIT // (warps * target.wave_size), 1))
    shape, device = (programs, x.shape[-1]), x.device
    sums = torch.empty(shape, dtype=torch.float32, device=device)
    launcher = triton_runtime.bind(norm_backward, programs, warps, (x, weight, grad, out, sums), arguments)
    add_up = _bind_sum(sums, torch.empty_like(weight), target)

    def backward_with_weight(x: Tensor, weight: Any, _: None, grad: Tensor) -> tuple[Tensor, Tensor]:
        out, grad_weight = torch.empty_like(x), torch.empty_like(weight)
        sums = torch.empty(shape, dtype=torch.float32, device=device)
        launcher((x, weight, grad, out, sums))
        add_up((sums, grad_weight))
        return out, grad_weight

    return backward_with_weight


def _bind_sum(sums: Tensor, out: Tensor, target: Target) -> Launcher:
    rows, width = sums.shape
    block_rows, block_columns, threads = _SUM
    arguments = {"rows": rows, "WIDTH": width, "BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": block_columns}
    programs = math.ceil(width / block_columns)
    return triton_runtime.bind(sum_rows, programs, threads // target.wave_size, (sums, out), arguments)


def _describe(
    call: NormCall, target: Target, least_tile: int, per_thread: int, **others: Tensor
) -> tuple[dict[str, Any], int]:
    """The arguments that both directions share, and the number of warps."""
    x, weight, form = call
    block_columns = power_of_two(x.shape[-1])
    tile = max(block_columns, least_tile)
    arguments = {
        **describe_rows(x=x, **others),
        "weight_column": 0 if weight is None else weight.stride(0),
        "eps": form.eps,
        "OFFSET": float(form.zero_centered),
        "WIDTH": x.shape[-1],
        "BLOCK_ROWS": tile // block_columns,
        "BLOCK_COLUMNS": block_columns,
    }
    return arguments, min(max(tile // (per_thread * target.wave_size), 1), target.max_warps)

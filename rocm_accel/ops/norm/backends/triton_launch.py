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
from rocm_accel.ops.norm.call import AnyNormCall, Gating
from rocm_accel.routing.backend import Backward, Forward, Wanted

_ROUNDINGS = {None: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
#: These were timed on an H100. They count elements and threads, so they carry over to waves of 64.
_FORWARD_TILE, _BACKWARD_TILE, _WIDEST_PAIR = 2048, 4096, 8192
_ELEMENTS_PER_THREAD = 32
#: The backward keeps this much in flight on a compute unit. More programs would only add partial sums.
_ELEMENTS_PER_UNIT = 16384
#: A gate adds a tensor to read and two values to hold for each element, so a thread takes fewer.
_GATED_TILE, _GATED_ELEMENTS_PER_THREAD, _GATED_ELEMENTS_PER_UNIT = 2048, 8, 8192
#: As None, these are compiled out and cost a plain norm's launch nothing to convert.
_NO_GATE_STRIDES = dict.fromkeys(("gate_outer", "gate_middle", "gate_inner", "gate_column"))
_SUM_TILE, _SUM_COLUMNS, _SUM_THREADS = 4096, 16, 256


def bind_forward(call: AnyNormCall) -> Forward:
    x, weight, gate, form = call.x, call.weight, call.gate, call.form
    dtype, keeps_dtype = form.out_dtype, form.out_dtype == x.dtype

    def forward(x: Tensor, weight: Tensor | None, gate: Tensor | None = None) -> tuple[Tensor]:
        # Parsing the dtype would show in the time of a small call.
        out = torch.empty_like(x) if keeps_dtype else torch.empty_like(x, dtype=dtype)
        launcher((x, weight, gate, out))
        return (out,)

    out = torch.empty_like(x, dtype=dtype)
    arguments = _describe(call, _FORWARD_TILE, out=out)
    per_thread = _ELEMENTS_PER_THREAD if gate is None else _GATED_ELEMENTS_PER_THREAD
    warps = _warps(arguments, triton_runtime.target(x.device), per_thread)
    arguments["ROUND_TO"] = _ROUNDINGS[form.round_to]
    arguments["GATE_ROUND_TO"] = _ROUNDINGS[(form.gating or Gating()).round_to]
    programs = math.ceil(arguments["rows"] / arguments["BLOCK_ROWS"]) * form.groups
    launcher = triton_runtime.bind(norm_forward, programs, warps, (x, weight, gate, out), arguments)
    return forward


def bind_backward(call: AnyNormCall, grad: Tensor, wanted: Wanted) -> Backward:
    x, weight, gate, groups = call.x, call.weight, call.gate, call.form.groups
    target, device, out = triton_runtime.target(x.device), x.device, torch.empty_like(x)
    least_tile, per_thread, per_unit = _backward_sizes(x.shape[-1] // groups, gate is not None)
    arguments = _describe(call, least_tile, grad=grad, out=out)
    # Each group gets this many programs.
    programs = math.ceil(arguments["rows"] / arguments["BLOCK_ROWS"])
    sums = None
    if weight is not None and wanted[1]:
        in_flight = target.compute_units * max(per_unit // _tile(arguments), 1)
        programs = min(programs, max(in_flight // groups, 1))
        sums = torch.empty((programs, x.shape[-1]), dtype=torch.float32, device=device)
    shape, count = (programs, x.shape[-1]), len(wanted)
    gate_dtype = gate.dtype if gate is not None and wanted[2] else None

    def backward(grad: Tensor, x: Tensor, weight: Any, gate: Tensor | None = None) -> tuple[Any, ...]:
        out = torch.empty_like(x)
        grad_gate = None if gate_dtype is None else torch.empty_like(x, dtype=gate_dtype)
        if add_up is None:
            launcher((x, weight, gate, grad, out, grad_gate, None))
            return (out, None, grad_gate)[:count]
        grad_weight, sums = torch.empty_like(weight), torch.empty(shape, dtype=torch.float32, device=device)
        launcher((x, weight, gate, grad, out, grad_gate, sums))
        add_up((sums, grad_weight))
        return (out, grad_weight, grad_gate)[:count]

    grad_gate = None if gate_dtype is None else torch.empty_like(x, dtype=gate_dtype)
    example, warps = (x, weight, gate, grad, out, grad_gate, sums), _warps(arguments, target, per_thread)
    launcher = triton_runtime.bind(norm_backward, programs * groups, warps, example, arguments)
    add_up = None if sums is None or weight is None else bind_sum(sums, torch.empty_like(weight), target)
    return backward


def _backward_sizes(width: int, is_gated: bool) -> tuple[int, int, int]:
    """Counts the elements of the smallest tile, of a thread and of a compute unit."""
    if is_gated:
        return _GATED_TILE, _GATED_ELEMENTS_PER_THREAD, _GATED_ELEMENTS_PER_UNIT
    # A program waits for each tile before it asks for the next, so two rows at a time are a tenth faster.
    least_tile = min(max(2 * power_of_two(width), _BACKWARD_TILE), _WIDEST_PAIR)
    # With many short rows in a tile, their scales and addresses take registers too.
    return least_tile, _ELEMENTS_PER_THREAD // (2 if width <= WIDEST_HEAD else 1), _ELEMENTS_PER_UNIT


def bind_sum(sums: Tensor, out: Tensor, target: Target, columns: int = _SUM_COLUMNS) -> Launcher:
    """Each program sums so many columns. More of them suit sums with few rows."""
    rows, width = sums.shape
    arguments = {"rows": rows, "WIDTH": width, "BLOCK_ROWS": _SUM_TILE // columns, "BLOCK_COLUMNS": columns}
    programs = math.ceil(width / columns)
    return triton_runtime.bind(sum_rows, programs, _SUM_THREADS // target.wave_size, (sums, out), arguments)


def _describe(call: AnyNormCall, least_tile: int, **others: Tensor) -> dict[str, Any]:
    """Gives the arguments that both directions share."""
    x, weight, gate, form = call.x, call.weight, call.gate, call.form
    width, gating = x.shape[-1] // form.groups, form.gating or Gating()
    block_columns = power_of_two(width)
    return {
        **_NO_GATE_STRIDES,
        **describe_rows(x=x, **others, **({} if gate is None else {"gate": gate})),
        "weight_column": 0 if weight is None else weight.stride(0),
        "eps": form.eps,
        "OFFSET": float(form.zero_centered),
        "ACTIVATION": gating.activation,
        "GATE_FIRST": gating.is_first,
        "WIDTH": width,
        "GROUPS": form.groups,
        "BLOCK_ROWS": max(least_tile // block_columns, 1),
        "BLOCK_COLUMNS": block_columns,
    }


def _tile(arguments: dict[str, Any]) -> int:
    return arguments["BLOCK_ROWS"] * arguments["BLOCK_COLUMNS"]


def _warps(arguments: dict[str, Any], target: Target, elements_per_thread: int) -> int:
    return min(_tile(arguments) // (elements_per_thread * target.wave_size), target.max_warps)

"""From a call's shapes and strides to launches of the gated activations' kernels."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.row_layout import describe_rows, power_of_two
from rocm_accel.libraries.triton_runtime import Launcher, Pointers
from rocm_accel.ops.glu.backends.triton_kernel import glu_backward, glu_forward
from rocm_accel.ops.glu.call import GluCall
from rocm_accel.routing.backend import Backward, Forward, Wanted

#: On an H100 this runs as fast as a copy, and no larger tile is faster.
_TILE, _THREADS = 1024, 128
#: Narrower tiles would read memory in pieces that are too short.
_LEAST_COLUMNS = 128


def bind_forward(call: GluCall) -> Forward:
    gate, up = call.gate, call.gate if call.up is None else call.up
    out = torch.empty_like(call.operands()[0])
    shape, strides = out.shape, out.stride()
    launcher = _bind(glu_forward, call, (gate, up, out), gate=gate, up=up, out=out)

    def forward(gate: Tensor, up: Tensor | None) -> tuple[Tensor]:
        out = gate.new_empty_strided(shape, strides) if up is None else torch.empty_like(gate)
        launcher((gate, gate if up is None else up, out))
        return (out,)

    return forward


def bind_backward(call: GluCall, grad: Tensor, wanted: Wanted) -> Backward:
    gate, up = call.gate, call.gate if call.up is None else call.up
    out = torch.empty_like(gate)
    launcher = _bind(glu_backward, call, (gate, up, grad, out, out), gate=gate, up=up, grad=grad, out=out)

    def backward(grad: Tensor, gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor | None]:
        grad_gate = torch.empty_like(gate)
        if up is None:
            launcher((gate, gate, grad, grad_gate, grad_gate))
            return grad_gate, None
        grad_up = torch.empty_like(gate)
        launcher((gate, up, grad, grad_gate, grad_up))
        return grad_gate, grad_up

    return backward


def _bind(kernel: Any, call: GluCall, example: Pointers, **tensors: Tensor) -> Launcher:
    width = call.width()
    # The largest power of two that divides the width leaves no lane idle.
    block_columns = min(max(width & -width, _LEAST_COLUMNS), power_of_two(width), _TILE)
    starts = (0, width if call.up is None else 0)
    gate_start, up_start = starts[::-1] if call.form.up_first else starts
    arguments: dict[str, Any] = {
        **describe_rows(**tensors),
        "ACTIVATION": call.form.activation,
        "GATE_START": gate_start,
        "UP_START": up_start,
        "WIDTH": width,
        "BLOCK_ROWS": _TILE // block_columns,
        "BLOCK_COLUMNS": block_columns,
    }
    programs = math.ceil(arguments["rows"] / arguments["BLOCK_ROWS"]) * math.ceil(width / block_columns)
    warps = _THREADS // triton_runtime.target(call.gate.device).wave_size
    return triton_runtime.bind(kernel, programs, warps, example, arguments)

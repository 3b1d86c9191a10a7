"""From a call's shapes and strides to launches of the convolution's kernels."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.row_layout import VECTOR, block_count, power_of_two
from rocm_accel.ops.conv.backends.triton_kernel import conv_backward, conv_forward, conv_step
from rocm_accel.ops.conv.call import ConvCall
from rocm_accel.ops.norm.backends.triton_launch import bind_sum
from rocm_accel.routing.backend import Backward, Forward, Wanted

_THREADS = 64
#: Runs are as long as they can be while each compute unit gets this many threads. It was timed on an H200.
_FORWARD_THREADS_PER_UNIT, _BACKWARD_THREADS_PER_UNIT = 896, 512
#: A shorter run would spend most of its steps on its neighbours' tokens.
_SHORTEST_RUN = 16
_SUM_COLUMNS = 64
_STEP_TILE, _STEP_THREADS = 512, 128


def bind_forward(call: ConvCall) -> Forward:
    if call.state is not None:
        return _bind_step(call, call.state)
    layout = _channels_last(call.x)
    programs, warps, _, arguments = _describe(call, _FORWARD_THREADS_PER_UNIT)
    example = *call[:4], call.x.new_empty_strided(*layout)
    launcher = triton_runtime.bind(conv_forward, programs, warps, example, arguments)

    def forward(x: Tensor, weight: Tensor, bias: Any, documents: Any, state: None) -> tuple[Tensor]:
        out = x.new_empty_strided(*layout)
        launcher((x, weight, bias, documents, out))
        return (out,)

    return forward


def bind_backward(call: ConvCall, grad: Tensor, wanted: Wanted) -> Backward:
    layout, (channels, taps) = _channels_last(call.x), call.weight.shape
    programs, warps, runs, arguments = _describe(call, _BACKWARD_THREADS_PER_UNIT, grad=grad)
    shape, dtype = (taps + (call.bias is not None), channels), call.weight.dtype
    if call.bias is not None and call.bias.dtype != dtype:
        # Autograd casts each gradient to its tensor's dtype.
        dtype = torch.float32

    def results(x: Tensor) -> tuple[Tensor, Any, Any]:
        if not any(wanted[1:3]):
            return x.new_empty_strided(*layout), None, None
        sums = x.new_empty((runs, math.prod(shape)), dtype=torch.float32)
        return x.new_empty_strided(*layout), sums, x.new_empty(shape, dtype=dtype)

    out, sums, totals = results(call.x)
    launcher = triton_runtime.bind(conv_backward, programs, warps, (*call[:4], grad, out, sums), arguments)
    add_up = (
        None if sums is None else bind_sum(sums, totals, triton_runtime.target(grad.device), _SUM_COLUMNS)
    )

    def backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Any, documents: Any, state: None) -> Any:
        out, sums, totals = results(x)
        launcher((x, weight, bias, documents, grad, out, sums))
        if add_up is None:
            return out, None, None, None, None
        add_up((sums, totals))
        return out, totals[:taps].t(), None if bias is None else totals[taps], None, None

    return backward


def _bind_step(call: ConvCall, state: Tensor) -> Forward:
    x, layout, window = call.x, _channels_last(call.x), power_of_two(state.shape[2] + 1)
    block = min(max(_STEP_TILE // window, 1), power_of_two(x.shape[1]))
    arguments = {
        **_describe_filter(call),
        **dict(zip(("x_batch", "x_channel"), x.stride(), strict=False)),
        **dict(zip(("state_batch", "state_channel", "state_token"), state.stride(), strict=True)),
        **{"STATE_LENGTH": state.shape[2], "BLOCK": block, "WINDOW": window},
    }
    programs = x.shape[0] * block_count(x.shape[1], block)
    warps = _STEP_THREADS // triton_runtime.target(x.device).wave_size
    example = *call[:3], state, x.new_empty_strided(*layout)
    launcher = triton_runtime.bind(conv_step, programs, warps, example, arguments)

    def step(x: Tensor, weight: Tensor, bias: Any, documents: None, state: Tensor) -> tuple[Tensor]:
        out = x.new_empty_strided(*layout)
        launcher((x, weight, bias, state, out))
        # Autograd may hold the state for an earlier pass, and must notice that it has changed.
        torch.autograd.graph.increment_version(state)
        return (out,)

    return step


def _channels_last(x: Tensor) -> tuple[torch.Size, tuple[int, ...]]:
    """Results get a projection's layout, which the layers after the convolution read."""
    _, channels, length = x.shape
    return x.shape, (length * channels, 1, channels)


def _describe_filter(call: ConvCall) -> dict[str, Any]:
    weight, bias = call.weight, call.bias
    return {
        **{"weight_channel": weight.stride(0), "weight_tap": weight.stride(1)},
        "bias_channel": 0 if bias is None else bias.stride(0),
        **{"CHANNELS": weight.shape[0], "TAPS": weight.shape[1], "SILU": call.form.activation == "silu"},
    }


def _describe(
    call: ConvCall, threads_per_unit: int, **others: Tensor
) -> tuple[int, int, int, dict[str, Any]]:
    """Gives the numbers of programs, warps and runs, and the arguments that both directions share."""
    (batch, channels, length), dilation = call.x.shape, call.form.dilation
    target, tensors = triton_runtime.target(call.x.device), {"x": call.x, **others}
    # AMD's GPUs want the widest accesses, and have twice the registers for them.
    block = min(_THREADS * (VECTOR if target.is_amd else VECTOR // 2), power_of_two(channels))
    # Triton 3.2's interpreter writes out of bounds with a block of one.
    block = max(block, 2)
    blocks, steps = block_count(channels, block), block_count(length, dilation)
    programs = target.compute_units * threads_per_unit // _THREADS
    run_length = max(block_count(steps, max(programs // (batch * dilation * blocks), 1)), _SHORTEST_RUN)
    runs = block_count(steps, run_length)
    # Strides are passed divided by their common alignment, which lets the compiler widen accesses.
    strides = {
        f"{name}_{label}": tensor.stride(axis) * (tensor.shape[axis] > 1)
        for name, tensor in tensors.items()
        for label, axis in (("batch", 0), ("token", 2))
    }
    align = math.gcd(VECTOR, *strides.values())
    documents_batch, documents_token = (0, 0) if call.documents is None else call.documents.stride()
    arguments = {
        **_describe_filter(call),
        **{name: stride // align for name, stride in strides.items()},
        **{f"{name}_channel": tensor.stride(1) for name, tensor in tensors.items()},
        **{"documents_batch": documents_batch, "documents_token": documents_token},
        **{"length": length, "runs": runs, "run_length": run_length},
        **{"DILATION": dilation, "ALIGN": align, "BLOCK": block},
    }
    runs *= batch * dilation
    return runs * blocks, _THREADS // target.wave_size, runs, arguments

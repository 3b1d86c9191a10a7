"""Norms, gated activations and convolutions alone, as transformers calls them. Memory bounds their speed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rocm_accel import causal_conv, glu, rms_norm
from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup, both_passes
from rocm_accel.measuring.timing import Contender, Work
from rocm_accel.ops.glu.reference import ACTIVATIONS

_EPS = 1e-6
_LIGER_GLU = {"silu": ("swiglu", "LigerSiLUMulFunction"), "gelu_tanh": ("geglu", "LigerGELUMulFunction")}
#: Both passes move as much memory as this many copies of an input. A norm reads three tensors and writes
#: two. With a gate it reads five and writes three, as a gated activation does.
_NORM_COPIES, _GLU_COPIES = 2.5, 4
_Kernel = Callable[..., Tensor]


def cases(setup: Setup) -> Cases:
    yield "glu-silu", partial(_glu, setup, 16384, 14336, "silu")
    yield "glu-gemma", partial(_glu, setup, 8192, 6912, "gelu_tanh")
    yield "glu-one-token", partial(_glu, setup, 8, 8192, "silu", copies=0)
    yield "norm-rows", partial(_norm, setup, 16384, 4096)
    yield "norm-heads", partial(_norm, setup, 16384, 32, 128)
    yield "norm-gemma", partial(_norm, setup, 8192, 1152, is_gemma=True)
    yield "norm-one-token", partial(_norm, setup, 8, 1, 2048, copies=0)
    yield "norm-gated-heads", partial(_gated_norm, setup, 8192 * 16, 128)
    yield "norm-gated-groups", partial(_gated_norm, setup, 8192, 8192, mamba_groups=8)
    yield "norm-gated-one-token", partial(_gated_norm, setup, 8 * 16, 128, copies=0)
    yield "conv", partial(_conv, setup, 4, 2048, 6144)


def _glu(setup: Setup, tokens: int, width: int, activation: str, copies: float = _GLU_COPIES) -> Comparison:
    def liger(gate: Tensor, up: Tensor) -> Tensor:
        module, name = _LIGER_GLU[activation]
        return getattr(import_module(f"liger_kernel.ops.{module}"), name).apply(gate, up)

    functions: dict[str, _Kernel] = {
        "stock": lambda gate, up: ACTIVATIONS[activation](gate) * up,
        OURS: partial(glu, activation=activation),
    }
    inputs = [setup.random(2 if setup.small else tokens, width) for _ in range(2)]
    return _compare(setup, functions, liger, inputs, copies)


def _norm(
    setup: Setup, tokens: int, *row: int, is_gemma: bool = False, copies: float = _NORM_COPIES
) -> Comparison:
    options: dict[str, Any] = {"zero_centered" if is_gemma else "cast_first": True}

    def stock(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _EPS)
        return (normed * (1.0 + weight.float())).to(x.dtype) if is_gemma else weight * normed.to(x.dtype)

    def liger(x: Tensor, weight: Tensor) -> Tensor:
        function = import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
        return function.apply(x, weight, _EPS, float(is_gemma), "gemma" if is_gemma else "llama")

    functions: dict[str, _Kernel] = {
        "stock": stock,
        OURS: lambda x, weight: rms_norm(x, weight, _EPS, **options),
        "F.rms_norm": lambda x, w: torch.nn.functional.rms_norm(x, w.shape, 1 + w if is_gemma else w, _EPS),
    }
    inputs = setup.random(2 if setup.small else tokens, *row), setup.random(row[-1])
    return _compare(setup, functions, liger, inputs, copies)


def _gated_norm(
    setup: Setup, rows: int, width: int, mamba_groups: int = 0, copies: float = _GLU_COPIES
) -> Comparison:
    """It is Qwen3.5's norm, which the gate follows, or with groups Mamba 2's, which follows the gate."""
    is_first, size = mamba_groups > 0, width // max(mamba_groups, 1)

    def stock(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
        factor = torch.nn.functional.silu(gate.float())
        wide = (x.float() * factor if is_first else x.float()).view(len(x), -1, size)
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _EPS)
        weighted = weight * normed.view(x.shape).to(x.dtype)
        return weighted if is_first else (weighted * factor).to(x.dtype)

    def ours(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
        return rms_norm(x, weight, _EPS, cast_first=True, gate=gate, gate_first=is_first, group_size=size)

    def fla(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
        function = import_module("fla.modules.fused_norm_gate").rms_norm_gated
        return function(x, gate, weight, None, "swish", eps=_EPS)

    functions: dict[str, _Kernel] = {"stock": stock, OURS: ours}
    if not is_first and setup.has("fla"):
        functions["fla"] = fla
    shape = 2 if setup.small else rows, width
    return _compare(
        setup, functions, None, (setup.random(*shape), setup.random(width), setup.random(*shape)), copies
    )


def _conv(setup: Setup, rows: int, length: int, channels: int) -> Comparison:
    """It is Qwen3.5's, from one projection's layout to that of the next layer. It moves as much as a norm."""

    def stock(x: Tensor, weight: Tensor) -> Tensor:
        out = torch.nn.functional.conv1d(x.mT, weight[:, None], padding=3, groups=channels)
        return torch.nn.functional.silu(out[..., : x.shape[1]]).mT.contiguous()

    def fla(x: Tensor, weight: Tensor) -> Tensor:
        return import_module("fla.modules.conv").causal_conv1d(x, weight, activation="silu")[0]

    functions: dict[str, _Kernel] = {
        "stock": stock,
        OURS: lambda x, weight: causal_conv(x.mT, weight, activation="silu").mT,
    }
    if setup.has("fla"):
        functions["fla"] = fla
    inputs = (
        setup.random(rows, setup.length(length), channels := setup.length(channels)),
        setup.random(channels, 4),
    )
    return _compare(setup, functions, None, inputs, _NORM_COPIES)


def _compare(
    setup: Setup,
    functions: dict[str, _Kernel],
    liger: _Kernel | None,
    inputs: Sequence[Tensor],
    copies: float,
) -> Comparison:
    """Times both passes beside so many copies of the first input, or with none a small forward call."""
    grad = torch.randn_like(inputs[0])

    def work(function: _Kernel, dtype: torch.dtype = setup.dtype) -> Work:
        # The tensors are copied, because Liger writes to its inputs and to the gradient.
        leaves = [x.to(dtype, copy=True).requires_grad_(copies > 0) for x in inputs]
        if not copies:
            return lambda: [function(*leaves)]
        return both_passes(function, leaves, grad.to(dtype, copy=True))

    def copy() -> Work:
        source = grad.new_empty(int(grad.numel() * copies))
        return lambda: [source.clone()]

    if liger and setup.has("liger_kernel"):
        functions["Liger"] = liger
    if setup.device.type == "cuda":
        functions["torch.compile"] = torch.compile(functions["stock"], dynamic=False)
    contenders = [Contender(name, partial(work, function)) for name, function in functions.items()]
    expected = [y.detach() for y in work(functions["stock"], torch.float32)()]
    if not copies:
        return Comparison(contenders, "call", expected)
    return Comparison([Contender("memory limit", copy, checked=False), *contenders], "kernel", expected)

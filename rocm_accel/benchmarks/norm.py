"""RMSNorm alone, in both passes, as transformers' modules call it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rocm_accel import rms_norm
from rocm_accel.benchmarks.peers import OURS, first_module, is_installed
from rocm_accel.benchmarks.rowwise import compare
from rocm_accel.measuring.comparison import Comparison, Setup

_EPS = 1e-6
#: The input's shape, and whether the norm is Gemma's.
_SHAPES = {
    "rows": ((16384, 4096), False),
    "heads": ((16384, 32, 128), False),
    "gemma": ((8192, 1152), True),
}


def _llama(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _EPS)).to(x.dtype)


def _gemma(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _EPS) * (1.0 + weight.float())).to(
        x.dtype
    )


def _case(setup: Setup, shape: Sequence[int], is_gemma: bool, is_one_token: bool = False) -> Comparison:
    inputs = setup.random(2 if setup.small else shape[0], *shape[1:]), setup.random(shape[-1])
    stock, options = (_gemma, {"zero_centered": True}) if is_gemma else (_llama, {"cast_first": True})

    def liger(x: Tensor, weight: Tensor) -> Tensor:
        function = first_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
        return function.apply(x, weight, _EPS, float(is_gemma), "gemma" if is_gemma else "llama")

    def native(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, 1 + weight if is_gemma else weight, _EPS)

    functions: dict[str, Callable[..., Tensor]] = {
        OURS: lambda x, weight: rms_norm(x, weight, _EPS, **options),
        "F.rms_norm": native,
    }
    if is_installed("liger_kernel", setup):
        functions["Liger"] = liger
    # The forward pass reads one tensor and writes one, and the backward reads two and writes one.
    return compare(stock, functions, inputs, copies=None if is_one_token else 2.5)


CASES: dict[str, Callable[[Setup], Comparison]] = {
    **{
        f"norm-{name}": functools.partial(_case, shape=shape, is_gemma=is_gemma)
        for name, (shape, is_gemma) in _SHAPES.items()
    },
    "norm-one-token": functools.partial(_case, shape=(8, 1, 2048), is_gemma=False, is_one_token=True),
}

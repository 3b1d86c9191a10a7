"""Gated activations alone, in both passes."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from rocm_accel import glu
from rocm_accel.benchmarks.peers import OURS, first_module, is_installed
from rocm_accel.benchmarks.rowwise import compare
from rocm_accel.measuring.comparison import Comparison, Setup
from rocm_accel.ops.glu.reference import ACTIVATIONS

_LIGER = {"silu": ("swiglu", "LigerSiLUMulFunction"), "gelu_tanh": ("geglu", "LigerGELUMulFunction")}


def _case(setup: Setup, tokens: int, width: int, activation: str, is_one_token: bool = False) -> Comparison:
    inputs = [setup.random(2 if setup.small else tokens, width) for _ in range(2)]

    def liger(gate: Tensor, up: Tensor) -> Tensor:
        module, name = _LIGER[activation]
        return getattr(first_module(f"liger_kernel.ops.{module}"), name).apply(gate, up)

    functions: dict[str, Callable[..., Tensor]] = {OURS: functools.partial(glu, activation=activation)}
    if is_installed("liger_kernel", setup):
        functions["Liger"] = liger
    # The forward pass reads two tensors and writes one, and the backward reads three and writes two.
    copies = None if is_one_token else 4
    return compare(lambda gate, up: ACTIVATIONS[activation](gate) * up, functions, inputs, copies)


CASES: dict[str, Callable[[Setup], Comparison]] = {
    "glu-silu": functools.partial(_case, tokens=16384, width=14336, activation="silu"),
    "glu-gemma": functools.partial(_case, tokens=8192, width=6912, activation="gelu_tanh"),
    "glu-one-token": functools.partial(_case, tokens=8, width=8192, activation="silu", is_one_token=True),
}

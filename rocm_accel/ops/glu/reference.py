"""Gated activations in plain, differentiable PyTorch."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from rocm_accel.ops.glu.call import GluCall


def _gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": _gelu_tanh,
}


def reference_glu(call: GluCall) -> Tensor:
    gate, up = call.operands()
    return ACTIVATIONS[call.form.activation](gate) * up

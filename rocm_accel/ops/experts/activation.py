"""What an expert does between its two projections."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[[Tensor], Tensor]
FUNCTIONS: dict[str, Function] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "identity": lambda x: x,
}


class Activation(NamedTuple):
    """``function(gate) * (up + up_offset)``, or ``function(up)`` without a gate."""

    function: str
    gated: bool = True
    #: Gate and up channels alternate. Otherwise the gate is the first half.
    interleaved: bool = False
    #: The gate is first clamped from above, and ``up`` from both sides.
    limit: float | None = None
    #: SiLU becomes ``gate * sigmoid(alpha * gate)``.
    alpha: float = 1.0
    up_offset: float = 0.0

    def apply(self, projected: Tensor) -> Tensor:
        if not self.gated:
            return self._function(projected)
        gate, up = (projected[..., ::2], projected[..., 1::2]) if self.interleaved else projected.chunk(2, -1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self._function(gate) * (up + self.up_offset)

    def _function(self, x: Tensor) -> Tensor:
        return FUNCTIONS[self.function](x) if self.alpha == 1 else x * torch.sigmoid(self.alpha * x)


#: This is left for the kernels to do after a caller's own function has run.
IDENTITY = Activation("identity", gated=False)

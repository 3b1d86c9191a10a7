"""A gated activation's call, in terms that belong to no host and no back end."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class GluForm(NamedTuple):
    """``activation(gate) * up``."""

    #: A key of ``reference.ACTIVATIONS``.
    activation: str
    #: Of the halves of one tensor, the gate is the second.
    up_first: bool = False


class GluKind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    #: This is the result's width.
    width: int
    halves: bool
    form: GluForm


class GluCall(NamedTuple):
    #: Without ``up``, its last axis holds both halves.
    gate: Tensor
    up: Tensor | None
    form: GluForm

    def kind(self) -> GluKind:
        return GluKind(self.gate.device, self.gate.dtype, self.width(), self.up is None, self.form)

    def size(self) -> int:
        return self.gate.numel() // (2 if self.up is None else 1)

    def width(self) -> int:
        return self.gate.shape[-1] // (2 if self.up is None else 1)

    def operands(self) -> tuple[Tensor, Tensor]:
        """Gives the gate, and what its activation multiplies."""
        if self.up is not None:
            return self.gate, self.up
        first, second = self.gate.chunk(2, -1)
        return (second, first) if self.form.up_first else (first, second)

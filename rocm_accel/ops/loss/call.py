"""One call of a language model's head and its cross-entropy."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

REDUCTIONS = ("mean", "sum", "none")
#: The gradients of ``hidden``, ``weight``, ``bias`` and ``adapter``.
Gradients = tuple[Tensor | None, ...]
#: A call has this many tensors, which its options follow.
TENSORS = 5


class LossKind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    vocabulary: int
    has_bias: bool
    has_softcap: bool


class LossCall(NamedTuple):
    """The logits are ``z = scale * (hidden @ weight.T + bias)``, or ``softcap * tanh(z / softcap)``."""

    #: [tokens, width]
    hidden: Tensor
    #: [vocabulary, width], of the same dtype.
    weight: Tensor
    #: [vocabulary], of the same dtype.
    bias: Tensor | None
    #: [vocabulary, rank], of the same dtype. These are further columns of ``weight``, which ``hidden`` has
    #: too. A low-rank adapter on the head is thus trained without a gradient for the whole weight.
    adapter: Tensor | None
    #: [tokens], int64.
    labels: Tensor
    ignore_index: int = -100
    reduction: str = "mean"
    scale: float = 1.0
    softcap: float | None = None

    def kind(self) -> LossKind:
        options = self.bias is not None, self.softcap is not None
        return LossKind(self.hidden.device, self.hidden.dtype, self.weight.shape[0], *options)

    def differentiates_in_forward(self) -> bool:
        """Gradients made before the loss's own is known would underflow in fp16, which needs a loss scale."""
        return self.reduction != "none" and self.hidden.dtype != torch.float16

    def size(self) -> int:
        """Counts the logits."""
        return self.hidden.shape[0] * self.weight.shape[0]

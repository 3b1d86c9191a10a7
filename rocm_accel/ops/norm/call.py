"""An RMSNorm call, in terms that belong to no host and no back end."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class NormForm(NamedTuple):
    """``weight * x / sqrt(mean(x^2) + eps)`` over the last axis, computed in fp32 or better."""

    eps: float
    out_dtype: torch.dtype
    #: Whether the factor is ``1 + weight``, as in Gemma.
    zero_centered: bool = False
    #: The 16-bit dtype that the normalised values are rounded to before they meet the weight, as in Llama.
    round_to: torch.dtype | None = None


class NormKind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype | None
    width: int
    out_dtype: torch.dtype
    zero_centered: bool
    round_to: torch.dtype | None


class NormCall(NamedTuple):
    x: Tensor
    weight: Tensor | None
    form: NormForm

    def kind(self) -> NormKind:
        weight_dtype = None if self.weight is None else self.weight.dtype
        return NormKind(self.x.device, self.x.dtype, weight_dtype, self.x.shape[-1], *self.form[1:])

    def size(self) -> int:
        return self.x.numel()

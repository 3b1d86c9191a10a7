"""An RMSNorm call, in terms that belong to no host and no back end."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

GATE_ACTIVATIONS = ("silu", "sigmoid")


class Gating(NamedTuple):
    """How ``activation(gate)`` multiplies a norm."""

    activation: str = "silu"
    #: Whether it multiplies the input, as in Mamba 2, and not the weighted result, as in Qwen3.5.
    is_first: bool = False
    #: The 16-bit dtype that the weighted result is rounded to before it meets the gate, as in Qwen3.5.
    round_to: torch.dtype | None = None


class NormForm(NamedTuple):
    """``weight * x / sqrt(mean(x^2) + eps)`` over the last axis, computed in fp32 or better."""

    eps: float
    out_dtype: torch.dtype
    #: Whether the factor is ``1 + weight``, as in Gemma.
    zero_centered: bool = False
    #: The 16-bit dtype that the normalised values are rounded to before they meet the weight, as in Llama.
    round_to: torch.dtype | None = None
    #: The last axis has this many equal parts, each with a mean of its own. The weight spans them all.
    groups: int = 1
    #: A ``GatedNormCall`` has this, and a ``NormCall`` does not.
    gating: Gating | None = None


class NormKind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype | None
    #: A mean is taken over this many elements.
    width: int
    out_dtype: torch.dtype
    zero_centered: bool
    round_to: torch.dtype | None
    groups: int
    gate_dtype: torch.dtype | None
    gating: Gating | None


class NormCall(NamedTuple):
    x: Tensor
    weight: Tensor | None
    form: NormForm

    @property
    def gate(self) -> None:
        return None

    def kind(self) -> NormKind:
        return _kind_of(self)

    def size(self) -> int:
        return self.x.numel()


class GatedNormCall(NamedTuple):
    """It is a type of its own, because each tensor of a call costs time even where it is None."""

    x: Tensor
    weight: Tensor | None
    #: It has the shape of ``x``, and any dtype and strides.
    gate: Tensor
    form: NormForm

    def kind(self) -> NormKind:
        return _kind_of(self)

    def size(self) -> int:
        return self.x.numel()


AnyNormCall = NormCall | GatedNormCall


def norm_call(x: Tensor, weight: Tensor | None, gate: Tensor | None, form: NormForm) -> AnyNormCall:
    return NormCall(x, weight, form) if gate is None else GatedNormCall(x, weight, gate, form)


def _kind_of(call: AnyNormCall) -> NormKind:
    x, form = call.x, call.form
    weight_dtype, gate_dtype = (None if y is None else y.dtype for y in (call.weight, call.gate))
    width = x.shape[-1] // form.groups
    return NormKind(x.device, x.dtype, weight_dtype, width, *form[1:5], gate_dtype, form.gating)

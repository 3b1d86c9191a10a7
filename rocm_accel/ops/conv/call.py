"""A call of the causal convolution, in terms that belong to no host and no back end."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

ACTIVATIONS = (None, "silu")


class ConvForm(NamedTuple):
    activation: str | None = None
    dilation: int = 1


class ConvKind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    state_dtype: torch.dtype | None
    channels: int
    taps: int
    state_length: int
    has_documents: bool
    form: ConvForm


class ConvCall(NamedTuple):
    """The result has the shape and dtype of ``x``, and is computed in fp32 or better."""

    #: Its axes are [batch, channels, length].
    x: Tensor
    #: Its axes are [channels, taps]. The last tap meets the current token.
    weight: Tensor
    bias: Tensor | None
    #: These [batch, length] integers change wherever a document begins. See ``comparable``.
    documents: Tensor | None
    #: This [batch, channels, any] tensor holds the inputs before ``x``, and is moved on in place.
    #: A call with it has one token, no dilation, no documents and no gradients.
    state: Tensor | None
    form: ConvForm

    def kind(self) -> ConvKind:
        x, weight, bias, documents, state, form = self
        dtypes = [None if tensor is None else tensor.dtype for tensor in (bias, state)]
        sizes = x.shape[1], weight.shape[1], 0 if state is None else state.shape[2]
        return ConvKind(
            x.device, x.dtype, weight.dtype, dtypes[0], dtypes[1], *sizes, documents is not None, form
        )

    def size(self) -> int:
        return self.x.numel()

    def misfit(self) -> str | None:
        """Says how the tensors' shapes or the options fail to make a call."""
        x, weight, bias, documents, state, form = self
        if x.ndim != 3:
            return f"x must be [batch, channels, length], not of shape {tuple(x.shape)}"
        batch, channels, length = x.shape
        if weight.ndim != 2 or weight.shape[0] != channels or not weight.shape[1]:
            return f"weight must be [{channels} channels, taps], not of shape {tuple(weight.shape)}"
        if bias is not None and bias.shape != (channels,):
            return f"bias must be [{channels} channels], not of shape {tuple(bias.shape)}"
        if documents is not None and documents.shape != (batch, length):
            return f"documents must be [{batch} rows, {length} tokens], not of shape {tuple(documents.shape)}"
        if state is None:
            return None
        least = max(weight.shape[1] - 1, 1)
        if state.ndim != 3 or state.shape[:2] != (batch, channels) or state.shape[2] < least:
            return f"state must be [{batch}, {channels}, {least} or more], not of shape {tuple(state.shape)}"
        if length != 1 or documents is not None or form.dilation != 1:
            return "a call with a state takes one token, no documents and no dilation"
        if any(size > 1 and not stride for size, stride in zip(state.shape, state.stride(), strict=True)):
            return "state is written to, so it cannot be an expanded tensor"
        return None

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in self[:5])


def comparable(documents: Tensor | None, form: ConvForm) -> Tensor | None:
    """Back ends compare numbers only at the taps, and between dilated taps one could change and return."""
    if documents is None or form.dilation == 1:
        return documents
    return (documents != documents.roll(1, 1)).cumsum(1)

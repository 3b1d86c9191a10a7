"""One call of a low-rank adapter. The layer beneath it is the caller's to run, so it may be quantised."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: The op gives the input for the base layer, and a function that adds the adapter to that layer's result.
Pending = tuple[Tensor, Callable[[Tensor], Tensor]]


class LoraForm(NamedTuple):
    """The dtypes in which the host would work."""

    #: The adapter's two products are at least as precise as products in this dtype.
    precision: torch.dtype
    #: The base layer gives this dtype, and so does the sum.
    result: torch.dtype
    #: On a GPU, which elements a seed drops depends on the dtype of the tensor that they are dropped from.
    dropped_from: torch.dtype


class LoraKind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    adapter_dtype: torch.dtype
    precision: torch.dtype
    result: torch.dtype
    rank: int
    has_dropout: bool


class LoraCall(NamedTuple):
    """``base(x) + scale * linear(linear(dropout(x), a), b, bias)``."""

    #: [..., inputs]
    x: Tensor
    #: [rank, inputs]
    a: Tensor
    #: [outputs, rank], of the same dtype.
    b: Tensor
    #: [outputs], of the same dtype.
    bias: Tensor | None
    #: This boolean mask marks the elements of ``x`` that dropout keeps. If it is None, the op draws it.
    keep: Tensor | None
    scale: float
    #: This probability is less than 1.
    dropout: float
    form: LoraForm

    def kind(self) -> LoraKind:
        dtypes = self.x.dtype, self.a.dtype, self.form.precision, self.form.result
        return LoraKind(self.x.device, *dtypes, len(self.a), self.dropout > 0)

    def size(self) -> int:
        return self.x.numel()

    def with_mask(self) -> LoraCall:
        """Draws the random numbers that ``torch.nn.Dropout`` would draw in the host."""
        if not self.dropout or self.keep is not None:
            return self
        x, dtype = self.x.detach(), self.form.dropped_from
        like = x if x.dtype is dtype else torch.empty_like(x, dtype=dtype)
        return self._replace(keep=torch.native_dropout(like, self.dropout, True)[1])

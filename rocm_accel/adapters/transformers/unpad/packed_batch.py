"""Where each token of a padded batch lies in the one packed row, and the way there and back."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.mask_rules import MaskRule
from rocm_accel.adapters.transformers.conv.documents import Documents
from rocm_accel.ops.attention.mask import Mask, TensorMasking
from rocm_accel.ops.attention.pieces import Span
from rocm_accel.ops.attention.schedules import packed_schedule
from rocm_accel.running.interception import is_batched

#: A loss that masks the padding may still leave this share of its largest gradient there, by rounding.
_ROUNDING = 2e-6


class PaddingStays(Exception):
    """The call must run padded. The arguments are the reason and, where the user can act, a remedy."""


class PackedBatch:
    """The row holds the real tokens, and two kinds of padding:

    - with ``before_rows``, the position before a left-padded row, whose prediction a shifted loss scores;
    - the padding with the batch's highest position, if no other token has it, because dynamic and long RoPE
      choose their frequencies by it. It comes last, and its results are dropped.
    """

    def __init__(
        self,
        real: NDArray[np.bool_],
        positions: NDArray[Any] | None,
        device: torch.device,
        before_rows: bool,
        is_hybrid: bool = False,
    ) -> None:
        self.shape = batch, length = real.shape
        if (np.diff(real, prepend=False, append=False).sum(1) > 2).any():
            raise PaddingStays("a row has padding between its tokens")
        #: This [batch, length] mask marks the positions whose results equal the host's.
        self.computed = real.copy()
        if before_rows:
            self.computed[:, :-1] |= real[:, 1:]
        tokens = np.flatnonzero(self.computed)
        # Each padded position repeats the nearest token of its row.
        last = np.cumsum(self.computed).reshape(real.shape) - 1
        sources = np.minimum(last + (np.cumsum(self.computed, 1) == 0), len(tokens) - 1)
        ends = [*accumulate(counts := self.computed.sum(1).tolist())]
        self._spans = [
            Span(range(end - count, end), range(end - keys, end), keys - count)
            for end, count, keys in zip(ends, counts, real.sum(1).tolist(), strict=True)
        ]
        documents, is_key = tokens // length, real.ravel()[tokens]

        positions = np.broadcast_to(np.arange(length) if positions is None else positions, real.shape).ravel()
        if positions[tokens].max() < positions.max():
            alone = range(len(tokens), len(tokens) + 1)
            self._spans.append(Span(alone, alone, 0))
            tokens = np.append(tokens, positions.argmax())
            documents, is_key = np.append(documents, batch), np.append(is_key, True)

        self.length = len(tokens)
        table = np.stack((tokens, positions[tokens], documents, is_key, np.arange(self.length)))
        tables = (torch.from_numpy(x.astype(np.int64)) for x in (table, np.stack((sources, ~self.computed))))
        by_token, by_place = (x.to(device, non_blocking=True) for x in tables)
        self.tokens, positions_row, self.documents, keep, self._order = by_token
        self.sources, self.is_padding = by_place
        self.position_ids, self._keep = positions_row[None], keep[None].bool()
        self.masks: list[LazyMask] = []
        self._for_hybrid: Documents | None = None
        if is_hybrid:
            last_tokens = np.maximum(np.array(ends) - 1, 0)
            self._for_hybrid = Documents(self.documents[None].int(), documents[None], last_tokens)

    def describe(self, mask_dtype: torch.dtype) -> dict[str, Tensor]:
        """Give the backbone's arguments that say where the rows lie."""
        if self._for_hybrid is None:
            # Without a mask, the host would read the positions from the device to look for documents.
            mask = torch.ones_like(self.position_ids, dtype=mask_dtype)
            return {"position_ids": self.position_ids, "attention_mask": mask}
        # A hybrid's layers blank the position before a row by this mask, as they do in the padded batch.
        mask, numbers = self._keep.to(mask_dtype), self._for_hybrid.stated()
        return {"position_ids": self.position_ids, "attention_mask": mask, "seq_idx": numbers}

    def pack(self, padded: Tensor) -> Tensor:
        """Turn [batch or 1, length, ...] into [1, tokens, ...]."""
        rows = padded.expand(self.shape[0], *padded.shape[1:]).flatten(0, 1)
        return rows.index_select(0, self.tokens.to(rows.device))[None]

    def pad(self, packed: Tensor, own_gradients: list[Tensor] | None = None) -> Tensor:
        """Turn [1, tokens, ...] into [batch, length, ...]. Padding repeats a token, as zeros could give NaN.

        ``own_gradients`` collects gradients that come from ``pack``, and so need no check and no wait.
        """
        return _Pad.apply(packed, self, own_gradients)

    def make_mask(self, rule: MaskRule | None, shape: tuple[int, ...], dtype: torch.dtype) -> LazyMask:
        """Return the model's mask for the packed row, with a schedule that needs no wait for the device."""
        if rule is None or rule.documents is not None or shape != (1, 1, self.length, self.length):
            raise PaddingStays(
                "its attention mask hides more than future tokens, a sliding window and padding"
            )
        described = Mask(rule.window, self._order, self._keep, self.documents[None])
        mask, schedule = (
            LazyMask.of(described, shape, dtype),
            packed_schedule(self._spans, rule.window, self._order.device),
        )
        mask.shared.masking = TensorMasking(described, self.length, schedule=schedule)
        mask.shared.is_unpadded = True
        self.masks.append(mask)
        return mask


class _Pad(torch.autograd.Function):
    """We cannot see a loss that the caller computes, but its gradient shows whether it read the padding."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, batch: PackedBatch, own_gradients: list[Tensor] | None) -> Tensor:
        ctx.is_padding, ctx.tokens, ctx.own_gradients = batch.is_padding, batch.tokens, own_gradients
        ctx.set_materialize_grads(False)
        return packed[0][batch.sources]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        own = ctx.own_gradients.pop() if ctx.own_gradients else None
        if own is None or is_batched(grad) or not own.is_set_to(grad):
            grad = _checked(grad, ctx.is_padding)
        return grad.reshape(-1, *grad.shape[2:]).index_select(0, ctx.tokens)[None], None, None


def _checked(grad: Tensor, is_padding: Tensor) -> Tensor:
    with torch.no_grad():
        sizes = torch.linalg.vector_norm(grad.reshape(is_padding.numel(), -1), torch.inf, dim=1)
        # An overflow under loss scaling puts NaN everywhere, and says nothing about the loss.
        sizes = sizes.nan_to_num(0, 0).float()
        reads_padding = sizes.mul(is_padding.flatten()).max() > _ROUNDING * sizes.max()
    if is_batched(grad):
        # Python cannot branch on one of many gradients.
        return grad * torch.where(reads_padding, torch.nan, 1).to(grad.dtype)
    if reads_padding:
        raise RuntimeError(
            "rocm_accel: the loss depends on outputs at padded positions, which unpad=True does not compute. "
            "Mask the padding in the loss, or leave out unpad=True."
        )
    return grad

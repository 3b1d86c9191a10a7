"""The bounds between sequences that flash attention takes from its arguments, and not from the mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rocm_accel import devices
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.ops.attention.call import CAUSAL, FULL


def with_documents(
    mask: Tensor | None, query: Tensor, key: Tensor, causal: bool, options: dict[str, Any]
) -> Tensor | None:
    """Flash attention separates the documents of one unpadded row, even where the mask does not."""
    batch, _, length, _ = query.shape
    bounds, positions = options.get("cu_seq_lens_q"), options.get("position_ids")
    if mask is None and bounds is not None and ("read_index" in options or key.shape[2] != length):
        return _continuous_batch_mask(length, key.shape[2], causal, options)
    if batch != 1 or length == 1 or key.shape[2] != length:
        return mask
    can_read = not (torch.compiler.is_compiling() or devices.is_capturing(query.device))
    if isinstance(mask, LazyMask) and can_read:
        if mask.documents is not None or (mask.keep is not None and not mask.keep.all()):
            return mask
    elif mask is not None and bounds is None:
        return mask
    tokens = torch.arange(length, device=query.device)
    if bounds is not None:
        documents = torch.bucketize(tokens, bounds.to(tokens), right=True)[None]
    elif can_read and positions is not None and positions.shape == (1, length):
        starts = positions == positions.min()
        # Other numberings, such as those of image patches, also repeat a position.
        if not (starts[:, 1:].any() & (starts[:, 1:] | (positions.diff() == 1)).all()):
            return mask
        documents = starts.cumsum(-1)
    else:
        return mask

    if can_read and mask is None:
        return LazyMask(
            (1, 1, length, length), torch.bool, CAUSAL if causal else FULL, tokens, None, documents
        )
    if can_read and isinstance(mask, LazyMask) and not mask.is_edited():
        return LazyMask(tuple(mask.shape), mask.dtype, mask.window, mask.positions, None, documents)
    seen = documents[:, None, :, None] == documents[:, None, None, :]
    if mask is None:
        return seen.tril() if causal else seen
    return mask.masked_fill(~seen, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def _continuous_batch_mask(queries: int, keys: int, causal: bool, options: dict[str, Any]) -> Tensor:
    """Continuous batching builds a mask only for SDPA and eager attention."""

    def places(tokens: int, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and its distance from that sequence's end."""
        token = torch.arange(tokens, device=bounds.device)
        sequence = torch.bucketize(token, bounds.long(), right=True)
        return sequence, bounds[sequence.clamp(max=len(bounds) - 1)] - token

    query_sequence, query_rest = places(queries, options["cu_seq_lens_q"])
    key_sequence, key_rest = places(keys, options["cu_seq_lens_k"])
    seen, behind = query_sequence[:, None] == key_sequence, key_rest - query_rest[:, None]
    if causal:
        seen &= behind >= 0
    if window := options.get("sliding_window"):
        seen &= behind.abs() < window
    return seen[None, None]

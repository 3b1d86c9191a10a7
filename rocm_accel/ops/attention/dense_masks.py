"""A dense mask of booleans or numbers, [batch, heads, queries, keys], in the forms that kernels take.

Both functions wait for the device.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention import ranges
from rocm_accel.ops.attention.bias import distinct
from rocm_accel.ops.attention.selective import unseen


@unseen
def as_ranges(mask: Tensor, queries: int, keys: int) -> Tensor | None:
    """Gives the table of ranges that says the same, as one does for padding, windows and documents."""
    mask = distinct(mask.detach()).expand(-1, -1, -1, keys)
    seen = mask if mask.dtype == torch.bool else mask == 0
    first_head = seen[:, 0]
    sees_any, as_bytes = first_head.any(2), first_head.view(torch.uint8)
    # Ranges must not move back. One that does is changed here, and then fails the comparison.
    end = ((keys - as_bytes.flip(2).argmax(2)) * sees_any).cummax(1).values
    first = as_bytes.argmax(2).where(sees_any, end).cummax(1).values
    table = ranges.table(
        first.expand(-1, queries), end.expand(-1, queries), first_head.any(1), None, end, keys
    )
    is_same = (ranges.visible(table, queries, slice(mask.shape[2]))[:, None] == seen).all()
    if mask is not seen:
        # The lowest float hides a key too, unless all of a query's keys have it.
        hiding = torch.full_like(end, -torch.inf, dtype=mask.dtype)
        hiding.masked_fill_(sees_any, torch.finfo(mask.dtype).min)
        is_same &= (seen | (mask <= hiding[:, None, :, None])).all()
    return table if is_same else None


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Gives the mask as numbers of this dtype, unless that would round them or their gradient."""
    if mask.dtype == dtype:
        return mask
    if mask.requires_grad and torch.is_grad_enabled():
        return None
    mask = distinct(mask)
    if mask.dtype == torch.bool:
        return mask.new_zeros((), dtype=dtype).where(mask, -torch.inf)
    bias = mask.to(dtype)
    return bias if (bias == mask).all() else None

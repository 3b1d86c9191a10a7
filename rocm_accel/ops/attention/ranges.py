"""A mask as the range of keys that each query sees, in a table that is made and read on the device.

The table is int32, [batch or 1, 4, queries + keys], with a column for each query and then for each key:

0. The first token that it meets on the other side. A query has -1 if its call's lengths make no sense.
1. The end of that range.
2. Its label. Two tokens meet only if their labels are equal, and one with a negative label meets none.
3. Whether its range may hold a token with another label. If not, the kernel need not compare them.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad


def table(
    first: Tensor, end: Tensor, keep: Tensor | None, documents: Tensor | None, own: Tensor, keys: int
) -> Tensor:
    """``first`` and ``end`` are [batch or 1, queries], within the keys, and never decrease along a row.

    They are narrowed to the keys to ``keep`` in the document of the key at each query's ``own`` position.
    """
    rows, queries = max(x.shape[0] for x in (first, keep, documents) if x is not None), first.shape[1]
    ranges = first.new_zeros((rows, 4, queries + keys), dtype=torch.int32)
    (labels, key_labels), gaps = ranges[:, 2].split((queries, keys), 1), ranges[:, 3, :queries]
    first, end = first.expand(rows, -1), end.expand(rows, -1)
    if documents is not None:
        in_order = (documents := documents.contiguous()).sort().values
        # A document's label is where it starts once they are in order, as they nearly always are.
        key_labels.copy_(starts := torch.searchsorted(in_order, documents))
        labels.copy_(starts := starts[:, own])
        ranges[:, 3] = is_mixed = (in_order != documents).any(1, keepdim=True)
        ends = torch.searchsorted(in_order, documents[:, own], right=True)
        first, end = first.where(is_mixed, first.maximum(starts)), end.where(is_mixed, end.minimum(ends))
    if keep is not None:
        kept_before = pad(keep.cumsum(1), (1, 0))
        skipped, reached = kept_before.gather(1, first), kept_before.gather(1, end)
        first = torch.searchsorted(kept_before, skipped, right=True) - 1
        end = torch.searchsorted(kept_before, reached)
        gaps |= end - first > reached - skipped
        key_labels.masked_fill_(~keep, -1)
    ranges[:, :2, :queries] = bounds = torch.stack((first, end), 1)
    # A key's queries begin after those that end before it, and end with the last that begins before it.
    numbers = torch.arange(keys, device=first.device).expand(rows, 2, -1).contiguous()
    ranges[:, :2, queries:] = torch.searchsorted(bounds, numbers, right=True).flip(1)
    return ranges


def of_blind_queries(ranges: Tensor, queries: int) -> Tensor:
    """Gives the table in which just those queries that see no key in ``ranges`` see all of them."""
    first, end, keys = ranges[:, 0, :queries], ranges[:, 1, :queries], ranges.shape[2] - queries
    blind, numbers = (first >= end).int(), torch.arange(queries, device=ranges.device)
    key_first = numbers.where(blind > 0, queries).amin(1, keepdim=True)
    key_end = ((numbers + 1) * blind).amax(1, keepdim=True)
    has_gaps = key_end - key_first > blind.sum(1, keepdim=True)
    key_first, key_end, has_gaps = (x.expand(-1, keys) for x in (key_first, key_end, has_gaps))
    zeros, key_zeros = torch.zeros_like(first), torch.zeros_like(key_end)
    halves = zeros, key_first, blind * keys, key_end, blind - 1, key_zeros, zeros, has_gaps
    return torch.cat(halves, 1).int().unflatten(1, (4, -1))


def visible(ranges: Tensor, queries: int, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
    """Gives [batch or 1, queries, keys] booleans, for these of the queries and keys."""
    first, end, label, _ = ranges[..., :queries][..., rows, None].unbind(1)
    key_label = ranges[:, 2, None, queries:][..., columns]
    key = torch.arange(ranges.shape[2] - queries, device=ranges.device)[columns]
    return (key >= first) & (key < end) & (key_label == label) & (label >= 0)

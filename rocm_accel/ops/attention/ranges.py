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
    rows = max(len(x) for x in (first, keep, documents) if x is not None)
    first, end = first.expand(rows, -1), end.expand(rows, -1)
    key_labels = key_gaps = first.new_zeros(()).expand(rows, keys)
    labels = gaps = first.new_zeros(()).expand_as(first)
    if documents is not None:
        documents = documents.contiguous()
        in_order = documents.sort().values
        # A document's label is where it starts once they are in order, as they nearly always are.
        key_labels = torch.searchsorted(in_order, documents)
        labels, is_mixed = key_labels[:, own], (in_order != documents).any(1, keepdim=True)
        ends = torch.searchsorted(in_order, documents[:, own], right=True)
        first, end = first.where(is_mixed, first.maximum(labels)), end.where(is_mixed, end.minimum(ends))
        gaps, key_gaps = is_mixed.expand_as(first), is_mixed.expand(-1, keys)
    if keep is not None:
        kept_before = pad(keep.cumsum(1), (1, 0))
        skipped, reached = kept_before.gather(1, first), kept_before.gather(1, end)
        first = torch.searchsorted(kept_before, skipped, right=True) - 1
        end = torch.searchsorted(kept_before, reached)
        gaps, key_labels = gaps | (end - first > reached - skipped), key_labels.where(keep, -1)
    numbers = torch.arange(keys, device=first.device).repeat(rows, 1)
    key_first, key_end = (torch.searchsorted(x.contiguous(), numbers, right=True) for x in (end, first))
    return _joined(first, key_first, end, key_end, labels, key_labels, gaps, key_gaps)


def of_blind_queries(ranges: Tensor, queries: int) -> Tensor:
    """Gives the table in which just those queries that see no key in ``ranges`` see all of them."""
    first, end, keys = ranges[:, 0, :queries], ranges[:, 1, :queries], ranges.shape[2] - queries
    blind, numbers = (first >= end).int(), torch.arange(queries, device=ranges.device)
    key_first = numbers.where(blind > 0, queries).amin(1, keepdim=True)
    key_end = ((numbers + 1) * blind).amax(1, keepdim=True)
    has_gaps = key_end - key_first > blind.sum(1, keepdim=True)
    key_first, key_end, has_gaps = (x.expand(-1, keys) for x in (key_first, key_end, has_gaps))
    zeros, key_zeros = torch.zeros_like(first), torch.zeros_like(key_end)
    return _joined(zeros, key_first, blind * keys, key_end, blind - 1, key_zeros, zeros, has_gaps)


def visible(ranges: Tensor, queries: int, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
    """Gives [batch or 1, queries, keys] booleans, for these of the queries and keys."""
    first, end, label, _ = ranges[..., :queries][..., rows, None].unbind(1)
    key_label = ranges[:, 2, None, queries:][..., columns]
    key = torch.arange(ranges.shape[2] - queries, device=ranges.device)[columns]
    return (key >= first) & (key < end) & (key_label == label) & (label >= 0)


def _joined(*halves: Tensor) -> Tensor:
    return torch.cat(halves, 1).int().unflatten(1, (4, -1))

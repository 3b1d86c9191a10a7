"""Tokens sorted by expert.

A slot is one of a token's ``top_k`` choices, numbered ``token * top_k + choice``. Sorting the slots by
expert gives the rows of every intermediate tensor. Skipped slots come last, as one more group.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Groups(NamedTuple):
    #: ``[tokens, top_k]``, int32. Flattened, it gives the slot of each sorted row.
    order: Tensor
    #: ``[experts + 1]``, int32: each expert's first row, and then the first skipped row.
    bounds: Tensor
    #: ``[slots, 3]``, int32: the expert, first row and group's end for each tile of rows in our products.
    #: How many entries are written depends on the tiles' height.
    tiles: Tensor

    @property
    def experts(self) -> int:
        return self.bounds.shape[0] - 1

    def expert_of_each_row(self) -> Tensor:
        """A skipped slot's row gets the number of experts."""
        rows = torch.arange(self.order.numel(), device=self.order.device, dtype=torch.int32)
        return torch.bucketize(rows, self.bounds[1:], right=True)

    def expert_of_each_slot(self) -> Tensor:
        return self.unsorted(self.expert_of_each_row()).view(self.order.shape)

    def unsorted(self, rows: Tensor) -> Tensor:
        """Goes from sorted rows to slots."""
        return torch.empty_like(rows).index_copy_(0, self.order.flatten().long(), rows)

    @staticmethod
    def empty(expert_index: Tensor, experts: int) -> Groups:
        order = torch.empty_like(expert_index, dtype=torch.int32, memory_format=torch.contiguous_format)
        return Groups(order, order.new_empty(experts + 1), order.new_empty(order.numel(), 3))

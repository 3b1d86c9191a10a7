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

    @staticmethod
    def empty(expert_index: Tensor, experts: int) -> Groups:
        order = torch.empty_like(expert_index, dtype=torch.int32, memory_format=torch.contiguous_format)
        return Groups(order, order.new_empty(experts + 1), order.new_empty(order.numel(), 3))

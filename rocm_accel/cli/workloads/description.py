"""How a workload is described."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rocm_accel.cli.comparison import Rig, Work

BATCH, DOCUMENTS = 2, 8


class Geometry(NamedTuple):
    heads: int
    key_heads: int
    head_dim: int


class Inputs:
    """Random tensors whose values are the same for every contender, and in every dtype."""

    def __init__(self, rig: Rig, dtype: torch.dtype | None = None) -> None:
        self.device, self.dtype = rig.device, dtype or rig.dtype
        self._precision = rig.dtype
        self._generator = torch.Generator(rig.device).manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self.device)
        return values.to(self._precision).to(self.dtype)

    def both_passes(self, forward: Callable[[], Sequence[Tensor]], leaves: Sequence[Tensor]) -> Work:
        for leaf in leaves:
            leaf.requires_grad_()
        grads: list[Tensor] = []

        def work() -> list[Tensor]:
            outs = forward()
            if not grads:
                grads.extend(self.random(*out.shape).to(out.dtype) for out in outs)
            # Waking autograd's thread takes longer than most of these calls. A model pays for that only once.
            with torch.autograd.set_multithreading_enabled(False):
                return [*outs, *torch.autograd.grad(outs, leaves, grads)]

        return work


class Workload(NamedTuple):
    host: str
    op: str
    label: str
    #: Called once the settings are in force, because a host's functions are looked up then.
    make: Callable[[Inputs], Work]
    #: With dropout, no two runs give results that can be compared.
    is_random: bool = False

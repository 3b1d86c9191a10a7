"""How a workload is described."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rocm_accel.measuring.timing import Work
from rocm_accel.routing.samples import Inputs

BATCH, DOCUMENTS = 2, 8


class Workload(NamedTuple):
    host: str
    op: str
    label: str
    #: This is called once the settings are in force, because a host's functions are looked up then.
    make: Callable[[Inputs], Work]
    #: With dropout, no two runs give results that can be compared.
    is_random: bool = False


def with_backward(forward: Work, leaves: Sequence[Tensor], inputs: Inputs) -> Work:
    """Makes work that gives the outputs, and then the leaves' gradients."""
    for leaf in leaves:
        leaf.requires_grad_()
    grads: list[Tensor] = []

    def work() -> list[Tensor]:
        outs = forward()
        if not grads:
            grads.extend(inputs.random(*out.shape).to(out.dtype) for out in outs)
        # Waking autograd's thread takes longer than most of these calls. A model pays for that only once.
        with torch.autograd.set_multithreading_enabled(False):
            return [*outs, *torch.autograd.grad(outs, leaves, grads)]

    return work

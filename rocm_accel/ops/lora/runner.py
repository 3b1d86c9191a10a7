"""The steps around a back end of ``lora``, which put the base layer between its two halves.

The first half runs in the autograd function of all ops, and saves all that the backward pass reads. A
checkpoint stops recomputing at the last tensor that is saved, so it never reaches the product of its last
layer. The base layer reads its input through that function too, whose backward pass can then add to the base
layer's gradient as it computes its own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.lora.backends.base import LoraBackend
from rocm_accel.ops.lora.call import LoraCall, Pending
from rocm_accel.running import binding
from rocm_accel.system.torch_internals import direct_apply


class _Sum(torch.autograd.Function):
    """``update`` holds no values, and only leads the gradient back to the first half."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, update: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return add(base)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, grad, None


_sum = direct_apply(_Sum)


def bind(backend: LoraBackend, call: LoraCall) -> binding.Run:
    options = call[5:]
    # The back ends bind nothing to a layout, so this serves calls with a mask too.
    first_half = binding.bind(backend, call)

    def run(*tensors: Any) -> Pending:
        whole = LoraCall._make((*tensors, *options)).with_mask()
        x, update, low = first_half(*whole[:5])
        add = partial(backend.add_update, whole, low)
        return x if x.requires_grad else whole.x, lambda base: _sum(base, update, add)

    return run

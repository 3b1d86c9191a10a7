"""Backward passes that no kernel can serve, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.running.interception import foreign_mode, is_batched


def needs_plain_backward(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, is batched, or has to show its ops to a mode."""
    return torch.is_grad_enabled() or is_batched(grad) or foreign_mode() is not None


def plain_gradients(
    formula: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Tensor | Sequence[Tensor]
) -> list[Any]:
    """Those of ``formula(*inputs)``, with None for an absent input. They get a graph if gradients are on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        own = [x if x is None else _own_input(x) for x in inputs]
        results = formula(*own)
    present = [x for x in own if x is not None]
    found = iter(torch.autograd.grad(results, present, grads, create_graph=create_graph))
    return [x if x is None else next(found) for x in own]


def _own_input(tensor: Tensor) -> Tensor:
    """Without a view of its own, a tensor that is given twice is credited with both paths twice."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()

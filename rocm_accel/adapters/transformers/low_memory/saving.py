"""Changing how autograd keeps some of the tensors that it saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.running.edit_watch import CAN_WATCH, is_edited, watch

#: It gives a saved tensor back.
Restore = Callable[[], Tensor]


def has_hooks() -> bool:
    """Whether saved-tensor hooks are in force. Ours would replace them, since only the innermost ones run."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def saving_with(choose: Callable[[Tensor], Restore | None]) -> Any:
    """Inside this context, ``choose`` sees each tensor that is saved. If it gives None, the tensor is kept.

    Autograd holds on to ``choose`` for as long as it holds the tensor.
    """
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: choose(x) or _kept(x), lambda restore: restore()
    )


def unless_edited(tensor: Tensor, restore: Restore) -> Restore:
    """With hooks in force, autograd no longer notices an edit itself."""
    edits, shape = watch(tensor) if CAN_WATCH else None, list(tensor.shape)

    def checked() -> Tensor:
        if edits and is_edited(*edits):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {shape}"
            )
        return restore()

    return checked


def _kept(tensor: Tensor) -> Restore:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return lambda: tensor
    # An output would keep its own node alive. A weight stays itself, since ZeRO-3 swaps its memory.
    kept = tensor if tensor.grad_fn is None else tensor.detach()
    return unless_edited(tensor, lambda: kept)

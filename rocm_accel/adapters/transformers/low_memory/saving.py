"""Changing how autograd keeps some of the tensors that it saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.running.edit_watch import CAN_WATCH, is_edited, watch

#: It gives a saved tensor back.
Restore = Callable[[], Tensor]


def are_hooks_allowed() -> bool:
    return _can_enter(saving_with(lambda _: None))


def can_add_hooks() -> bool:
    """Ours would replace any saved-tensor hooks that are in force, since only the innermost ones run."""
    return _can_enter(torch.autograd.graph.disable_saved_tensors_hooks("")) and are_hooks_allowed()


def _can_enter(context: Any) -> bool:
    try:
        with context:
            return True
    except RuntimeError:
        return False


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

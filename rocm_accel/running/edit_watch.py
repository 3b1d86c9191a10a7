"""Noticing that a tensor has been edited in place, without keeping its memory alive."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rocm_accel.system import torch_internals

#: Without this, every tensor counts as edited.
_version_of = torch_internals.find("version_of")
_EDITED = (
    "rocm_accel: the op {op!r} kept its input for the backward pass, and that tensor has since been edited "
    "in place, as by `h += mlp(norm(h))`. Write `h = h + ...`, or leave the op to the model's own code with "
    'enable({op}="host") or ROCM_ACCEL_{variable}=host.'
)


class EditWatch:
    def __init__(self, tensor: Tensor) -> None:
        # A detached tensor shares the count of edits, and keeps it when it is given other memory.
        self._counter = tensor.detach()
        self._counter.data = tensor.new_empty(0)
        self._edits = _version_of and _version_of(self._counter)

    def any(self) -> bool:
        return self.show_in(self._counter)

    def show_in(self, tensor: Tensor) -> bool:
        return not _version_of or bool(_version_of(tensor) > self._edits)


def kept_input(ctx: Any, tensor: Tensor) -> Tensor:
    """Gives the tensor to save for an input of which the host's code would keep a copy."""
    kept = tensor.clone() if not _version_of or tensor.is_inference() else tensor
    ctx.input_edits = EditWatch(tensor) if kept is tensor else None
    return kept


def saved_tensors(ctx: Any, op: str) -> tuple[Any, ...]:
    """Gives a context's saved tensors. It raises if the first, from ``kept_input``, has been edited."""
    if (edits := ctx.input_edits) is None or not edits.any():
        return ctx.saved_tensors
    message = _EDITED.format(op=op, variable=op.upper())
    try:
        saved = ctx.saved_tensors
    except RuntimeError as error:
        raise RuntimeError(message) from error
    # Autograd does not check what hooks hand back. That may be an intact copy, or a checkpoint's edited one.
    if edits.show_in(saved[0]):
        raise RuntimeError(message)
    return saved

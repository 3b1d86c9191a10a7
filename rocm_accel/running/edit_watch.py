"""Noticing that a tensor has been edited in place, without keeping its memory alive."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.system import devices, torch_internals

#: Without this, every tensor counts as edited.
_version_of = torch_internals.find("version_of")
CAN_WATCH = _version_of is not None
#: It tells whether saved-tensor hooks are in force. Without them, autograd itself notices an edit.
saving_hooks = (devices.torch_release() >= (2, 8) and torch_internals.find("saving_hooks")) or (
    lambda _: True
)
_EDITED = (
    "rocm_accel: the op {op!r} kept its input for the backward pass, and that tensor has since been edited "
    "in place, as by `h += mlp(norm(h))`. Write `h = h + ...`, or leave the op to the model's own code with "
    'enable({op}="host") or ROCM_ACCEL_{variable}=host.'
)


#: A watch is a tensor with no memory that shares another's count of edits, and that count at the start.
Watch = tuple[Tensor, int]
_empties: dict[tuple[torch.dtype, torch.device], Tensor] = {}


def watch(tensor: Tensor) -> Watch:
    if (empty := _empties.get(kind := (tensor.dtype, tensor.device))) is None:
        with torch.inference_mode(False):
            empty = _empties[kind] = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    # A detached tensor shares the count of edits, and keeps it when it is given other memory.
    counter = tensor.detach()
    counter.data = empty
    return counter, _version_of and _version_of(counter)


def is_edited(tensor: Tensor, edits_before: int) -> bool:
    return not _version_of or bool(_version_of(tensor) > edits_before)


def edit_error(op: str) -> RuntimeError:
    return RuntimeError(_EDITED.format(op=op, variable=op.upper()))

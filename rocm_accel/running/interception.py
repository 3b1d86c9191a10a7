"""Situations in which a kernel launch would go behind torch's back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.running.contexts import (
    CAN_TELL,
    HIDDEN_MODE,
    current,
    dispatch_stack_at,
    dispatch_stack_length,
)
from rocm_accel.system.torch_internals import find

are_functorch_transforms_active, is_jit_tracing = (
    find("are_functorch_transforms_active"),
    find("is_jit_tracing"),
)
_CAN_TELL = all((CAN_TELL, are_functorch_transforms_active, is_jit_tracing))
_TRACING = "torch is tracing a graph"
_PLAIN = (Tensor, torch.nn.Parameter, type(None))


def why_intercepted(tensors: Iterable[Any] = ()) -> str | None:
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return f"an argument is a {type(tensor).__name__}, not a plain tensor"
        if tensor is not None and tensor.is_neg():
            return "an argument is lazily negated, as the imaginary part of a conjugate is"
    if not _CAN_TELL:
        return "this torch does not show whether a transform or a tracer is active"
    if is_jit_tracing():
        return _TRACING
    if current.forward_ad_level() >= 0 or are_functorch_transforms_active():
        return "a torch.func transform or forward-mode differentiation is active"
    if length := dispatch_stack_length():
        for mode in map(dispatch_stack_at, range(length)):
            if mode is HIDDEN_MODE:
                return f"{type(mode).__name__} is active"
            if mode.is_infra_mode():
                return _TRACING
    return None


def is_batched(*gradients: Tensor | None) -> bool:
    """Autograd may run many gradients at once. Such a tensor has no memory to hand to a kernel."""
    if why_intercepted(gradients):
        return True
    try:
        for gradient in gradients:
            if gradient is not None:
                gradient.data_ptr()
    except RuntimeError:
        return True
    return False

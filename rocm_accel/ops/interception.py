"""Situations in which a kernel launch would go behind torch's back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

try:
    from rocm_accel.torch_internals import (
        DispatchModeKey,
        are_functorch_transforms_active,
        dispatch_stack_length,
        forward_ad_level,
        get_dispatch_mode,
        is_jit_tracing,
        is_legacy_batched_tensor,
    )

    _TRACING_MODES = (DispatchModeKey.PROXY, DispatchModeKey.FAKE)
    _CAN_TELL = True
except (ImportError, AttributeError):
    _CAN_TELL = False

_PLAIN = (Tensor, torch.nn.Parameter, type(None))


def why_intercepted(tensors: Iterable[Any] = ()) -> str | None:
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return f"an argument is a {type(tensor).__name__}, not a plain tensor"
        if tensor is not None and tensor.is_neg():
            return "an argument is lazily negated, as the imaginary part of a conjugate is"
    if not _CAN_TELL:
        return "this torch does not show whether a transform or a tracer is active"
    if are_functorch_transforms_active() or forward_ad_level(forward_ad) >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    if is_jit_tracing() or (dispatch_stack_length() and any(map(get_dispatch_mode, _TRACING_MODES))):
        return "torch is tracing a graph"
    return None


def is_batched(gradient: Tensor) -> bool:
    """Whether autograd is running many gradients at once. Such a tensor has no memory to hand to a kernel."""
    return why_intercepted((gradient,)) is not None or is_legacy_batched_tensor(gradient)

"""Situations in which a kernel launch would go behind torch's back, or behind a mode of the user's."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rocm_accel.running.overrides import foreign_kernel

try:
    from rocm_accel.system.torch_internals import (
        DispatchModeKey,
        are_functorch_transforms_active,
        dispatch_stack_at,
        dispatch_stack_length,
        forward_ad_level,
        function_stack_at,
        function_stack_length,
        get_dispatch_mode,
        is_jit_tracing,
        is_legacy_batched_tensor,
    )

    _TRACING_MODES = (DispatchModeKey.PROXY, DispatchModeKey.FAKE)
    _CAN_TELL = True
except (ImportError, AttributeError):
    _CAN_TELL = False

_PLAIN = (Tensor, torch.nn.Parameter, type(None))
#: Their modes only observe, save results for a checkpoint, or set a default device.
_KNOWN_MODES = ("torch.", "rocm_accel.")


class _Recomputation(threading.local):
    #: While a checkpoint recomputes: the modes around the backward pass, and the forward's ``foreign_mode``.
    replaced: tuple[list[Any], str | None] | None = None


_recomputation = _Recomputation()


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


def foreign_mode() -> str | None:
    """Names a mode or a registered kernel that may change values, and so has to see the host's own ops."""
    around, reason = _recomputation.replaced or ((), foreign_kernel())
    if reason or not (_CAN_TELL and (dispatch_stack_length() or function_stack_length())):
        return reason
    for mode in _active_modes():
        if mode not in around and not type(mode).__module__.startswith(_KNOWN_MODES):
            return f"{type(mode).__name__} is active, and may redefine any torch function"
    return None


@contextlib.contextmanager
def modes_as_in_forward(in_forward: str | None) -> Iterator[None]:
    """A recomputation must take its forward's route, whichever modes surround the backward pass."""
    outer, _recomputation.replaced = (
        _recomputation.replaced,
        (_active_modes() if _CAN_TELL else [], in_forward),
    )
    try:
        yield
    finally:
        _recomputation.replaced = outer


def _active_modes() -> list[Any]:
    return [
        *map(function_stack_at, range(function_stack_length())),
        *map(dispatch_stack_at, range(dispatch_stack_length())),
    ]

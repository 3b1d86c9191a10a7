"""Situations in which a kernel launch would go behind torch's back, or behind a mode of the user's."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rocm_accel.running.overrides import foreign_kernel
from rocm_accel.running.recomputation import as_in_forward, this_thread
from rocm_accel.system.torch_internals import find

are_functorch_transforms_active = find("are_functorch_transforms_active")
forward_ad_level, is_jit_tracing = find("forward_ad_level"), find("is_jit_tracing")
dispatch_stack_length = find("dispatch_stack_length")
_CAN_TELL = all((are_functorch_transforms_active, forward_ad_level, is_jit_tracing, dispatch_stack_length))
#: This stands for any mode where torch does not show which one is active.
_HIDDEN_MODE = type("a mode that this torch does not show", (), {"__module__": ""})()
dispatch_stack_at = find("dispatch_stack_at") or (lambda _: _HIDDEN_MODE)
function_stack_length, function_stack_at = find("function_stack_length"), find("function_stack_at")
if not (function_stack_length and function_stack_at):
    function_stack_length = functools.partial(torch.overrides.has_torch_function, (None,))
    function_stack_at = [_HIDDEN_MODE].__getitem__

_TRACING = "torch is tracing a graph"
_PLAIN = (Tensor, torch.nn.Parameter, type(None))
#: The modes of these packages only observe, save results for a checkpoint, or set a default device.
_KNOWN_MODES = ("torch.", "rocm_accel.")


class _Recomputation(threading.local):
    #: A recomputation holds the modes around its backward pass here, and its forward's ``foreign_mode``.
    replaced: tuple[list[Any], str | None] | None = None


_recomputation = _Recomputation()


@as_in_forward
def _is_forward_mode_on() -> bool:
    return _CAN_TELL and forward_ad_level(forward_ad) >= 0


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
    is_dual = _is_forward_mode_on() if this_thread.answers else forward_ad_level(forward_ad) >= 0
    if is_dual or are_functorch_transforms_active():
        return "a torch.func transform or forward-mode differentiation is active"
    if length := dispatch_stack_length():
        for mode in map(dispatch_stack_at, range(length)):
            if mode is _HIDDEN_MODE:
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


def foreign_mode() -> str | None:
    """Names a mode or a registered kernel that may change values, and so has to see the host's own ops."""
    around, reason = _recomputation.replaced or ((), foreign_kernel())
    if reason or not (_CAN_TELL and (dispatch_stack_length() or function_stack_length())):
        return reason
    for mode in active_modes():
        if mode not in around and not type(mode).__module__.startswith(_KNOWN_MODES):
            return f"{type(mode).__name__} is active, and may redefine any torch function"
    return None


@contextlib.contextmanager
def modes_as_in_forward(in_forward: str | None) -> Iterator[None]:
    """A recomputation must take its forward's route, whichever modes surround the backward pass."""
    outer, _recomputation.replaced = (
        _recomputation.replaced,
        (active_modes(), in_forward),
    )
    try:
        yield
    finally:
        _recomputation.replaced = outer


def active_modes() -> list[Any]:
    if not _CAN_TELL:
        return []
    return [
        *map(function_stack_at, range(function_stack_length())),
        *map(dispatch_stack_at, range(dispatch_stack_length())),
    ]

"""A back end that is bound to one layout of a call, and the autograd function that every op runs in.

A call is a named tuple. Its tensors, any of which may be None, come first, and hashable options follow.
A model makes hundreds of calls in a step, and small ones are bound by Python. So whatever follows from
shapes, strides and options is worked out once, and a repeated call only launches kernels.
"""

from __future__ import annotations

import functools
import itertools
import typing
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.routing.backend import Backend, Backward, Wanted
from rocm_accel.routing.router import RouteCache
from rocm_accel.running.edit_watch import CAN_WATCH, edit_error, is_edited, saving_hooks, watch
from rocm_accel.running.plain_gradients import needs_plain_backward, on_tensors, plain_gradients
from rocm_accel.system.torch_internals import direct_apply

#: It takes a call's tensors, and gives the result with autograd.
Run = Callable[..., Any]
Tensors = tuple[Any, ...]


@functools.cache
def tensor_count(call_type: Any) -> int:
    hints = typing.get_type_hints(call_type).values()
    return len(list(itertools.takewhile(lambda hint: hint in (Tensor, Tensor | None), hints)))


def layouts(tensors: Sequence[Any]) -> list[Hashable]:
    return [x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors]


class Binding:
    """It keeps no tensor alive."""

    __slots__ = ("_inference", "_options", "_type", "backend", "known_passes")

    def __init__(self, backend: Backend[Any, Any], call_type: type, *options: Any) -> None:
        self.backend, self._type, self._options = backend, call_type, options
        self.known_passes: dict[Wanted, Passes] = {}
        self._inference: Any = None

    def run(self, *tensors: Any) -> Any:
        if torch.is_grad_enabled():
            for x in tensors:
                if x is not None and x.requires_grad:
                    return _apply(*tensors, self)
        if self._inference is None:
            self._inference = self.backend.bind_forward(self.call(tensors), (False,) * len(tensors))
        return self._inference(*tensors)[0]

    def call(self, tensors: Tensors) -> Any:
        return self._type(*tensors, *self._options)

    def passes(self, tensors: Tensors, wanted: Wanted) -> Passes:
        if (known := self.known_passes.get(wanted)) is None:
            known = self.known_passes[wanted] = Passes(self, tensors, wanted[: len(tensors)])
        return known


class Passes:
    """The forward and the backward for one choice of the inputs that take gradients."""

    def __init__(self, binding: Binding, tensors: Tensors, wanted: Wanted) -> None:
        call = binding.call(tensors)
        self.wanted = wanted
        self.forward = binding.backend.bind_forward(call, wanted)
        self.recording = binding.backend.recording(call, wanted)
        self.input_shape = list(tensors[0].shape)
        self._unread = {n: layouts(tensors)[n] for n in self.recording.unread if tensors[n] is not None}
        self._backwards: dict[Hashable, Backward] = {}

    def backward(self, binding: Binding, grads: Tensors, tensors: Tensors, kept: Tensors) -> Sequence[Any]:
        # Offloading hooks may hand saved tensors back with other strides.
        key = tuple([x is None or x.stride() for x in grads + tensors])
        if (backward := self._backwards.get(key)) is None:
            call = binding.call(self._with_unread(tensors, _outline))
            backward = self._backwards[key] = binding.backend.bind_backward(call, grads, self.wanted)
        return backward(*grads + tensors + kept)

    def plain_backward(self, binding: Binding, grads: Tensors, tensors: Tensors, kept: Tensors) -> list[Any]:
        call = binding.call(self._with_unread(tensors, _zeros))
        formula = on_tensors(binding.backend.formula(call, kept), call, len(tensors))
        return plain_gradients(formula, call[: len(tensors)], grads, self.wanted)

    def _with_unread(self, tensors: Tensors, make: Callable[..., Tensor]) -> Tensors:
        unread: dict[int, Any] = self._unread
        return tuple(make(*unread[n]) if n in unread else x for n, x in enumerate(tensors))


def _outline(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _zeros(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, binding = arguments
        wanted = ctx.needs_input_grad
        passes = binding.known_passes.get(wanted) or binding.passes(arguments[:-1], wanted)
        result, *kept = passes.forward(*tensors)
        unread, constant, watched_op, watched = passes.recording
        edits: tuple[Any, ...] = ()
        for n in unread:
            tensors[n] = None
        for n in watched if watched_op else ():
            if tensors[n].is_inference() or not CAN_WATCH:
                tensors[n] = tensors[n].clone()
            elif saving_hooks(True):
                edits += ((n, *watch(tensors[n])),)
        if constant:
            ctx.mark_non_differentiable(*[result[n] for n in constant])
        held = (kept.pop(),) if kept and not isinstance(kept[-1], Tensor) else ()
        ctx.bound = binding, passes, held, edits
        ctx.save_for_backward(*tensors, *kept)
        if held or type(result) is tuple:
            # An optimiser skips a weight that has no gradient, but decays one whose gradient is zero.
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        binding, passes, held, edits = ctx.bound
        count = len(passes.wanted)
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (count + 1)
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            # Autograd's complaint about an edit gives the tensor's shape.
            if passes.recording.watched_op and f"{passes.input_shape}]" in str(error):
                raise edit_error(passes.recording.watched_op) from error
            raise
        # Autograd does not check what hooks hand back. It may be an intact copy, or an edited recomputation.
        for n, counter, edits_before in edits:
            if is_edited(counter, edits_before) and is_edited(saved[n], edits_before):
                raise edit_error(passes.recording.watched_op)
        if needs_plain_backward(grads, binding.backend.is_aten):
            return *passes.plain_backward(binding, grads, saved[:count], saved[count:] + held), None
        return *passes.backward(binding, grads, saved[:count], saved[count:] + held), None


# Function.apply spends microseconds on torch.func's transforms, which callers have already ruled out.
_apply = direct_apply(_Kernels)
_bindings = RouteCache()


def binding_of(backend: Backend[Any, Any], call: Any) -> Binding:
    call_type: Any = type(call)
    count = tensor_count(call_type)
    key = backend, call_type, call[count:], *layouts(call[:count])
    return _bindings.get(key) or _bindings.keep(key, Binding(backend, call_type, *call[count:]))


def bind(backend: Backend[Any, Any], call: Any) -> Run:
    return binding_of(backend, call).run


def run_on(backend: Backend[Any, Any], call: Any) -> Any:
    """Runs one call without routing it, as sample cases do."""
    return binding_of(backend, call).run(*call[: tensor_count(call.__class__)])

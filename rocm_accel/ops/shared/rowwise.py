"""Running the ops that take one or two tensors and treat each row by itself: norms and gated activations.

A model makes hundreds of these calls in a step, and small ones are bound by Python. So a back end is bound
once to a call's shapes and strides, and a repeated call only looks that binding up.

A call is a named tuple of a tensor, an optional tensor and a hashable form.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries import row_layout, triton_runtime
from rocm_accel.reporting.reasons import Reason, opt_in
from rocm_accel.routing import router
from rocm_accel.routing.backend import Backend, Call, Kind
from rocm_accel.routing.op import Baseline
from rocm_accel.running.edit_watch import kept_input, saved_tensors
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.plain_gradients import needs_plain_backward, plain_gradients
from rocm_accel.system import devices

#: From a call's tensors: the result, and a tensor to keep for the backward pass if it needs one.
Forward = Callable[[Tensor, Any], tuple[Tensor, Tensor | None]]
#: From a call's tensors, what was kept and the result's gradient: the gradients of the two tensors.
Backward = Callable[[Tensor, Any, Any, Tensor], Sequence[Any]]
_MAX_AXES = 4


class RowwiseBackend(Backend[Kind, Call]):
    """Calls reach it with at most four axes. What it binds must not keep their tensors alive."""

    #: The op in plain PyTorch.
    reference: Callable[[Call], Tensor]

    @abstractmethod
    def bind_forward(self, call: Call) -> Forward:
        """For tensors with this call's shapes, strides, dtypes and device."""

    @abstractmethod
    def bind_backward(self, call: Call, grad: Tensor, second_learns: bool) -> Backward:
        """The same, and for gradients with this one's strides."""

    def formula(self, make_call: Callable[..., Call], form: Hashable) -> Callable[[Tensor, Any], Tensor]:
        return lambda first, second: self.reference(make_call(first, second, form))


class PlainBackend(RowwiseBackend[Any, Any]):
    """The op's reference. Like a kernel it keeps only the inputs, and so runs again in the backward pass."""

    def refusals(self, kind: Any, baseline: Baseline) -> list[Reason]:
        on_gpu = devices.platform(kind.device) != "cpu"
        return self.limits.broken_by(kind) + [opt_in("no faster than the host on a GPU")] * on_gpu

    def bind_forward(self, call: Any) -> Forward:
        formula = self.formula(type(call), call.form)
        return lambda first, second: (formula(first, second), None)

    def bind_backward(self, call: Any, grad: Tensor, second_learns: bool) -> Backward:
        formula = self.formula(type(call), call.form)
        return lambda first, second, _, grad: plain_gradients(formula, (first, second), grad)


class TritonBackend(RowwiseBackend[Kind, Call]):
    """Our own kernels. A subclass imports them, and so Triton, only once a call is bound."""

    def refusals(self, kind: Any, baseline: Baseline) -> list[Reason]:
        dtypes = tuple(field for field in kind if isinstance(field, torch.dtype))
        reasons = triton_runtime.refusals(kind.device, dtypes) or self.limits.broken_by(kind)
        return (
            reasons
            + [opt_in("Triton's interpreter is slower than PyTorch")] * triton_runtime.is_interpreted()
        )

    def check_call(self, call: Any) -> Reason | None:
        return row_layout.why_too_large(call[0])


class _Binding:
    """A back end's two passes for one layout of a call."""

    __slots__ = ("backend", "backwards", "form", "forward", "make_call", "op")

    def __init__(self, backend: RowwiseBackend[Any, Any], call: Any) -> None:
        self.backend, self.make_call, self.form = backend, type(call), call.form
        # A call's class is in its op's folder.
        self.op = type(call).__module__.split(".")[-2]
        self.forward = backend.bind_forward(call)
        self.backwards: dict[Hashable, Backward] = {}

    def run(self, first: Tensor, second: Tensor | None) -> Tensor:
        if torch.is_grad_enabled() and (first.requires_grad or (second is not None and second.requires_grad)):
            return _apply(first, second, self)
        return self.forward(first, second)[0]


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor | None, binding: _Binding) -> Tensor:
        out, kept = binding.forward(first, second)
        ctx.binding = binding
        ctx.save_for_backward(kept_input(ctx, first), second, kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        binding, second_learns = ctx.binding, ctx.needs_input_grad[1]
        first, second, kept = saved_tensors(ctx, binding.op)
        if needs_plain_backward(grad):
            formula = binding.backend.formula(binding.make_call, binding.form)
            return *plain_gradients(formula, (first, second), grad), None
        # Offloading hooks may hand saved tensors back with other strides.
        key = first.stride(), second is None or second.stride(), grad.stride(), second_learns
        if (backward := binding.backwards.get(key)) is None:
            call = binding.make_call(first, second, binding.form)
            backward = binding.backwards[key] = binding.backend.bind_backward(call, grad, second_learns)
        return *backward(first, second, kept, grad), None


# Function.apply spends microseconds on torch.func's transforms, which callers have already ruled out.
_apply: Any = super(torch.autograd.Function, _WithGradients).apply
_bindings = router.RouteCache()


def run_on(backend: RowwiseBackend[Any, Any], call: Any) -> Tensor:
    return _binding(backend, call).run(*call[:2])


def _binding(backend: RowwiseBackend[Any, Any], call: Any) -> _Binding:
    key = (
        backend,
        call.form,
        *[x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in call[:2]],
    )
    if (binding := _bindings.get(key)) is None:
        _bindings.keep(key, binding := _Binding(backend, call))
    return binding


class Runner:
    """Routes, counts and runs one op's calls from one host."""

    def __init__(self, host: str, op: str, make_call: Callable[..., Any]) -> None:
        self._host, self._op, self._make_call = host, op, make_call
        self._known = router.RouteCache()

    def run(self, first: Tensor, second: Tensor | None, form: Hashable) -> Tensor | None:
        """None where the host's own code has to run. The tensors must be plain, and fit each other."""
        of_second = second is None or (second.stride(), second.dtype)
        key = form, first.shape, first.stride(), first.dtype, first.device, of_second
        if (known := self._known.get(key)) is None:
            return self._route_and_run(first, second, form, key)
        counter, run = known
        counter.calls += 1
        return run and run(first, second)

    def run_if_plain(self, first: Tensor, second: Tensor | None, form: Hashable) -> Tensor | None:
        """For any tensors. The compiler is left the plain formula, which it fuses with its neighbours."""
        if torch.compiler.is_compiling():
            return None
        if reason := why_intercepted((first, second)):
            router.leave_or_raise(self._host, self._op, reason)
            return None
        return self.run(first, second, form)

    def _route_and_run(
        self, first: Tensor, second: Tensor | None, form: Hashable, key: Hashable
    ) -> Tensor | None:
        if first.is_meta or not first.numel():
            router.leave(self._host, self._op, "there is nothing to compute")
            return None
        if first.ndim > _MAX_AXES:
            merged = (
                x.flatten(0, -_MAX_AXES) if x is not None and x.ndim > 1 else x for x in (first, second)
            )
            out = self.run(*merged, form)  # type: ignore[arg-type, call-arg]
            return None if out is None else out.view(*first.shape[:-1], -1)
        call = self._make_call(first, second, form)
        route = router.choose(self._host, self._op, (call,))
        run = route.backend and _binding(route.backend, call).run
        if route.is_stable:
            self._known.keep(key, (route.counter, run))
        return run and run(first, second)

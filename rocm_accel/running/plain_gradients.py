"""The one fallback for gradients: autograd over an op's plain PyTorch formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.reporting.reasons import Reason, opt_in
from rocm_accel.routing.backend import Backend, Backward, Forward, Wanted
from rocm_accel.routing.op import Baseline
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.running.interception import is_batched
from rocm_accel.system import devices


def needs_plain_backward(grads: Sequence[Any], modes_see_kernels: bool) -> bool:
    """Whether this backward pass is itself differentiated, is batched, or has to show its ops to a mode."""
    return torch.is_grad_enabled() or is_batched(*grads) or not (modes_see_kernels or foreign_mode() is None)


def plain_gradients(
    formula: Callable[..., Any], inputs: Sequence[Any], grads: Sequence[Tensor | None], wanted: Wanted
) -> list[Any]:
    """Gives the wanted gradients of ``formula(*inputs)``. They get a graph if gradients are on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        own = [_own_input(x) if learns else x for x, learns in zip(inputs, wanted, strict=True)]
        results = formula(*own)
    pairs = zip([results] if isinstance(results, Tensor) else results, grads, strict=False)
    outputs, given = zip(*[(y, grad) for y, grad in pairs if grad is not None], strict=True)
    learning = [x for x, learns in zip(own, wanted, strict=True) if learns]
    found = iter(torch.autograd.grad(outputs, learning, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if learns else None for learns in wanted]


def _own_input(tensor: Tensor) -> Tensor:
    """Without a view of its own, a tensor that is given twice is credited with both paths twice."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


class PlainBackend(Backend[Any, Any]):
    """The op's reference as a back end. Like a kernel it keeps only the inputs, and so runs again later."""

    def refusals(self, kind: Any, baseline: Baseline) -> list[Reason]:
        on_gpu = devices.platform(kind.device) != "cpu"
        return self.limits.broken_by(kind) + [opt_in("no faster than the host on a GPU")] * on_gpu

    def bind_forward(self, call: Any, wanted: Wanted) -> Forward:
        return on_tensors(lambda call: (self.reference(call),), call, len(wanted))

    def bind_backward(self, call: Any, grads: Sequence[Any], wanted: Wanted) -> Backward:
        return bind_plain_backward(self.reference, call, len(grads), wanted)


def bind_plain_backward(reference: Callable[[Any], Any], call: Any, results: int, wanted: Wanted) -> Backward:
    formula = on_tensors(reference, call, len(wanted))
    return lambda *given: plain_gradients(formula, given[results:], given[:results], wanted)


def on_tensors(function: Callable[[Any], Any], call: Any, count: int) -> Callable[..., Any]:
    """Turns a function of a call into one of its ``count`` tensors, with this call's options."""
    call_type, options = type(call), call[count:]
    return lambda *tensors: function(call_type(*tensors, *options))

"""The autograd nodes around deferred logits.

The loss has two ways back to the head: the fused loss, and the logits. Its gradient takes the second way once
somebody has been given the logits, since a hook or a request for their gradient can then be anywhere.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.loss.fingerprint import has_changed
from rocm_accel.adapters.transformers.loss.formula import Formula, apply_steps, aten
from rocm_accel.ops.loss.call import TENSORS, LossCall
from rocm_accel.ops.loss.reference import head_product
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing import router

#: With the tokens in this many parts, a backward pass through the logits needs less memory than the host's.
_PARTS = 4


@dataclass
class Readings:
    """Which of the tensors between a head and its loss have been handed out, in order."""

    model_name: str
    formulas: list[Formula] = field(default_factory=list)
    #: These are in the model's output, and can be handed out later.
    offered: list[Formula] = field(default_factory=list)


class Watched(NamedTuple):
    """What the host's backward pass would read from the head, and so must not change before ours."""

    weight_fingerprint: Tensor | None
    #: This is the adapter's own weight. The loss may have been given a cast of it.
    adapter: Tensor | None
    adapter_fingerprint: Tensor | None

    def pairs(self, weight: Tensor) -> tuple[tuple[Any, Tensor | None], ...]:
        return (weight, self.weight_fingerprint), (self.adapter, self.adapter_fingerprint)


class Linear(torch.autograd.Function):
    """The node of a product whose result is made by ``make_result``."""

    @staticmethod
    def forward(ctx: Any, make_result: Callable[[], Tensor], *operands: Tensor | None) -> Tensor:
        hidden, weight, _, adapter = operands
        ctx.save_for_backward(hidden, weight, adapter)
        ctx.set_materialize_grads(False)
        return make_result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        (hidden, weight, adapter), (_, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        rows, inputs = grad.reshape(-1, len(weight)), hidden.reshape(-1, hidden.shape[-1])
        parts, width = [x for x in (weight, adapter) if x is not None], weight.shape[1]
        return (
            None,
            torch.cat([rows @ x for x in parts], 1).view(hidden.shape) if wanted[0] else None,
            rows.T @ inputs[:, :width] if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            rows.T @ inputs[:, width:] if wanted[3] else None,
        )


class Gathered(torch.autograd.Function):
    """It keeps a head's operands in the memory that ZeRO-3 has gathered. The first stands in for the logits.

    ZeRO-3 would make a gradient of zeros for the logits. It hooks the first operand instead, just once, so
    its record of the step is the same as on a rank that does not fuse. All the gradients pass through this
    one node, since ZeRO-3 has the weight only between that hook and the input's gradient.
    """

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        aliases = tuple(x.detach() for x in operands)
        ctx.mark_non_differentiable(
            *[aliases[n] for n in range(1, len(aliases)) if not ctx.needs_input_grad[n]]
        )
        return aliases

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


class Tanh(torch.autograd.Function):
    """torch's own node would save its result, which a saved-tensor hook would then read."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, formula: Formula, *operands: Tensor | None) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        ctx.formula = formula
        return logits.tanh()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            hidden, *parameters = ctx.saved_tensors
            logits = head_product(apply_steps(ctx.formula.selections, hidden), *parameters)
            grad = aten.tanh_backward(grad, apply_steps(ctx.formula.pointwise, logits))
        return grad, None, None, None, None, None


class Shell(torch.autograd.Function):
    """A plain tensor that has no values yet, and whose gradient is passed on to the argument."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        strides = (0,) * logits.ndim
        return torch.empty_strided(logits.shape, strides, dtype=logits.dtype, device=logits.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class EitherWay(torch.autograd.Function):
    """``shells`` follow the tensors that ``formulas`` describe, and the last of those is the loss's input.

    Whichever way the gradient takes, the backward pass visits the logits' node, where FSDP has put its hook.
    """

    @staticmethod
    def forward(
        ctx: Any,
        loss: Tensor,
        call: LossCall,
        readings: Readings,
        watched: Watched,
        formulas: list[Formula],
        *shells: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(*call[:TENSORS], *watched)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.readings, ctx.formulas, ctx.shells = call[TENSORS:], readings, formulas, shells
        ctx.addresses = {x.data_ptr() for x, known in watched.pairs(call.weight) if known is not None}
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * len(ctx.shells)
        saved, readings = ctx.saved_tensors, ctx.readings
        call, watched = LossCall(*saved[:TENSORS], *ctx.options), Watched(*saved[TENSORS:])
        # A saved-tensor hook may hand back a rounded copy, at another address.
        if any(
            known is not None and x.data_ptr() in ctx.addresses and has_changed(x, known)
            for x, known in watched.pairs(call.weight)
        ):
            raise RuntimeError(
                f"rocm_accel: the head of {readings.model_name} has changed since the forward pass, whose "
                'logits the fused loss did not keep. Change it after backward(), or pass loss="host".'
            )
        # The graph of this pass is kept for a second derivative, and the logits may be read before that.
        given = readings.formulas or (readings.offered if torch.is_grad_enabled() else [])
        read = [ctx.formulas.index(formula) for formula in given if formula in ctx.formulas]
        if grad is None or not read:
            return grad, None, None, None, None, *grads
        why = "its logits were read" + (
            "" if readings.formulas else " or, with create_graph=True, may yet be"
        )
        remedy = "read them after backward()" if readings.formulas else ""
        reason = f"{readings.model_name}: {why}, so the backward pass went through all of them"
        router.leave(HOST, "loss", reason, remedy)
        place = read[-1]
        grads[place] = _gradient_of(ctx.shells[place], ctx.formulas[place], ctx.formulas[-1], call, grad)
        return None, None, None, None, None, *grads


def _gradient_of(shell: Tensor, before: Formula, whole: Formula, call: LossCall, grad: Tensor) -> Tensor:
    """The logits are computed anew, because their reader may have edited them."""
    create_graph, parts = torch.is_grad_enabled(), []
    if call.reduction == "mean":
        grad = grad / (call.labels != call.ignore_index).sum()
    shell.detach().as_strided((), ()).zero_()
    with torch.enable_grad():
        rows = apply_steps(whole.selections[len(before.selections) :], shell)
        tables = rows, call.hidden, call.labels, grad.expand(len(rows))
        for zeros, hidden, labels, grad_of_part in zip(*(x.chunk(_PARTS) for x in tables), strict=True):
            logits = apply_steps(before.pointwise, head_product(hidden, *call[1:4])).detach()
            logits = apply_steps(whole.pointwise[len(before.pointwise) :], logits + zeros)
            logits = logits.to(working_dtype(logits.dtype))
            losses = F.cross_entropy(logits, labels, ignore_index=call.ignore_index, reduction="none")
            parts += torch.autograd.grad(losses, zeros, grad_of_part, create_graph=create_graph)
        return torch.autograd.grad(rows, shell, torch.cat(parts), create_graph=create_graph)[0]

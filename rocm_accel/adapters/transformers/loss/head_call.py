"""One call of a model's head, whose product is put off until it is known whether anyone needs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel import devices
from rocm_accel.adapters.signature import is_default
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.loss.formula import Formula
from rocm_accel.adapters.transformers.loss.label_preview import LabelPreview
from rocm_accel.ops.interception import why_intercepted
from rocm_accel.ops.loss import runner
from rocm_accel.ops.loss.call import REDUCTIONS, LossCall
from rocm_accel.ops.loss.reference import reference_logits
from rocm_accel.ops.stand_in_recipe import Recipe
from rocm_accel.routing import counts, router

Operands = tuple[Tensor, Tensor, Tensor | None]
#: Those options of ``F.cross_entropy`` whose default is not None.
_DEFAULTS = {"label_smoothing": 0.0}


@dataclass
class GradientRequest:
    """Whether anyone has asked for the gradient of the logits, which the fused loss does not produce."""

    model_name: str
    is_made: bool = False


class HeadCall:
    """Shared by the head's output and by all the deferred tensors that are derived from it."""

    def __init__(
        self, model_name: str, labels: LabelPreview, operands: Operands, is_private: tuple[bool, ...]
    ) -> None:
        """``is_private`` says of each operand whether it is a copy that nothing else can change."""
        self.operands: tuple[Any, ...] = operands
        self._labels, self._is_private = labels, is_private
        self.gradient_request = GradientRequest(model_name)
        self.is_grad_enabled = torch.is_grad_enabled()
        #: Until the model's forward returns.
        self.is_open = True
        self.is_fused = False
        #: Why it is not.
        self.obstacle: str | None = None
        self._recipes: list[weakref.ref[Recipe]] = []

    def product(self) -> Tensor:
        return F.linear(*self.operands)

    def defer(self, compute: Callable[[], Tensor]) -> Recipe:
        recipe = Recipe(compute, (), self.operands[0].device)
        self._recipes.append(weakref.ref(recipe))
        return recipe

    def compute_all(self) -> None:
        """All at once, since an edit of one tensor must not reach those that were derived before it."""
        for reference in self._recipes:
            if (recipe := reference()) is not None and recipe.result is None:
                recipe.materialize()
                # This frees the steps before it, unless someone holds them.
                del recipe.compute
        self._recipes, self.operands = [], ()

    def note_use(self, function: str) -> None:
        self.obstacle = self.obstacle or f"its logits go through {function} before any loss that is known"

    def copy_operands(self) -> None:
        pairs = zip(self.operands, self._is_private, strict=True)
        self.operands = tuple(x if x is None or is_private else x.clone() for x, is_private in pairs)
        self._is_private = True, True, True

    def close(self) -> None:
        """From here on an optimiser may change the weight, or FSDP free it, so the logits need a copy.

        It is made last, to take the place of the loss's chunk in memory. It is freed with the logits.
        """
        self.is_open = False
        if any(reference() is not None for reference in self._recipes):
            self.operands = tuple(None if x is None else x.detach() for x in self.operands)
            self.copy_operands()

    def cross_entropy(
        self,
        logits: Tensor,
        formula: Formula | None,
        labels: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        **others: Any,
    ) -> Tensor | None:
        """``F.cross_entropy`` of the logits that ``formula`` describes, or None if it needs their values."""
        if not self.is_open or formula is None or reduction not in REDUCTIONS:
            return None
        if given := [name for name, value in others.items() if not is_default(value, _DEFAULTS.get(name))]:
            self.obstacle = f"its cross-entropy has {given[0]}"
            return None
        fits = logits.ndim == 2 and labels.shape == logits.shape[:1] and labels.device == logits.device
        if not fits or not len(labels) or labels.dtype != torch.long or why_intercepted((labels,)):
            self.obstacle = "its cross-entropy does not have one label for each row of logits"
            return None
        hidden, weight, bias = self.operands
        options = ignore_index, reduction, *formula.scale_and_softcap()
        call = LossCall(formula.select(hidden), weight, bias, labels, *options)
        if (route := router.find(HOST, "loss", (call,))).backend is None:
            self.obstacle = "; ".join(counts.as_texts(route.reasons))
            return None
        is_dense = self._labels.are_dense_and_valid(ignore_index, weight.shape[0])
        run = runner.run_on_all_tokens if is_dense else runner.run
        loss, self.is_fused = run(route.count().backend, call), True
        if loss.requires_grad:
            loss = _ThroughLogits.apply(loss, logits, call, self.gradient_request)
        return loss if devices.is_autocasting(logits.device) else loss.to(logits.dtype)


class Linear(torch.autograd.Function):
    """The node of a product whose result is made by ``make_result``."""

    @staticmethod
    def forward(
        ctx: Any, make_result: Callable[[], Tensor], hidden: Tensor, weight: Tensor, _: Any
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return make_result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (hidden, weight), (_, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, weight.shape[0])
        return (
            None,
            (rows @ weight).view(hidden.shape) if wanted[0] else None,
            rows.T @ hidden.reshape(-1, weight.shape[1]) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class _ThroughLogits(torch.autograd.Function):
    """Sends the loss's gradient to the fused loss or, if theirs was asked for, through the logits.

    In either case the backward pass visits the logits' node, where FSDP has put its hook.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, call: LossCall, request: GradientRequest) -> Tensor:
        ctx.save_for_backward(*call[:4])
        ctx.set_materialize_grads(False)
        ctx.options, ctx.request = call[4:], request
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or not ctx.request.is_made:
            return grad, None, None, None
        reason = "a backward pass computed all of its logits, because their gradient was asked for"
        router.leave(HOST, "loss", f"{ctx.request.model_name}: {reason}")
        call, create_graph = LossCall(*ctx.saved_tensors, *ctx.options), torch.is_grad_enabled()
        logits = reference_logits(call).requires_grad_()
        with torch.enable_grad():
            loss = F.cross_entropy(
                logits, call.labels, ignore_index=call.ignore_index, reduction=call.reduction
            )
        return None, *torch.autograd.grad(loss, logits, grad, create_graph=create_graph), None, None

"""The loss as an op that ``torch.compile`` does not look into, lest it hold all the logits."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor

from rocm_accel import registry
from rocm_accel.ops.loss.backends.base import NONE_WANTED
from rocm_accel.ops.loss.call import Gradients, LossCall
from rocm_accel.ops.loss.reference import reference_loss
from rocm_accel.ops.loss.runner import labelled_rows, scatter_rows, select_rows
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.backend import Wanted
from rocm_accel.running.custom_op import CustomOp


class _LossOp(CustomOp):
    """It keeps the gradients that the forward pass computes."""

    waits = True

    def empty_results(self, call: LossCall, wanted: Wanted) -> list[Tensor]:
        shape = call.labels.shape if call.reduction == "none" else ()
        early: Any = itertools.compress(call, wanted if call.differentiates_in_forward() else ())
        loss = call.hidden.new_empty(shape, dtype=working_dtype(call.hidden.dtype))
        return [loss, *(x.new_empty(x.shape) for x in early)]

    def backend(self, call: LossCall, route: int, is_forward: bool) -> Any:
        # Unlike the reference, this one holds only a chunk of the logits.
        return super().backend(call, route, is_forward) or registry.backend(self.op, "torch")

    def forward(self, call: LossCall, route: int, wanted: Wanted) -> list[Tensor]:
        rows, early = labelled_rows(call), wanted if call.differentiates_in_forward() else NONE_WANTED
        loss, gradients = self.backend(call, route, True).loss(select_rows(call, rows), early)
        loss = scatter_rows(loss, rows, len(call.labels)) if loss.ndim else loss
        return [loss, *(x for x in _of_all_tokens(gradients, call, rows) if x is not None)]

    def backward(self, call: LossCall, route: int, wanted: Wanted, grad: Tensor, results: Any) -> Gradients:
        rows = labelled_rows(call)
        grad = grad[rows] if grad.ndim and rows is not None else grad
        gradients = self.backend(call, route, False).gradients(select_rows(call, rows), grad, wanted)
        return _of_all_tokens(gradients, call, rows)

    def traced_backward(self, call: LossCall, route: int, wanted: Wanted, grad: Tensor, results: Any) -> Any:
        if len(results[1:]) == sum(wanted):
            return [(x.to(grad.dtype) * grad).to(x.dtype) for x in results[1:]]
        return super().traced_backward(call, route, wanted, grad, results)


def _of_all_tokens(gradients: Gradients, call: LossCall, rows: Tensor | None) -> Gradients:
    hidden, *others = gradients
    return None if hidden is None else scatter_rows(hidden, rows, len(call.labels)), *others


_OP = _LossOp("linear_cross_entropy", "loss", LossCall, reference_loss)


def run(call: LossCall) -> Tensor:
    return reference_loss(call) if call.hidden.is_meta or not call.hidden.numel() else _OP.run(call)

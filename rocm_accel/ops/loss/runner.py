"""Running a loss call on a back end, with gradients."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.loss.backends.base import LossBackend
from rocm_accel.ops.loss.call import LossCall
from rocm_accel.ops.loss.reference import reference_loss
from rocm_accel.routing.op import Baseline
from rocm_accel.running.plain_gradients import needs_plain_backward, plain_gradients
from rocm_accel.system import devices

#: With fewer logits the host's kernels are done before ours are launched.
_FEWEST_LOGITS = 2**26
#: With a greater share of tokens labelled, gathering them costs more than skipping the others saves.
_DENSE_SHARE = 0.98


def baseline_of(call: LossCall) -> Baseline:
    """A call with few tokens gains nothing: its logits are smaller than the weight's gradient."""
    tokens, width = call.hidden.shape
    is_small = call.size() < _FEWEST_LOGITS or 2 * tokens < width
    return Baseline.SMALL if is_small and not call.hidden.is_cpu else Baseline.UNFUSED


def run(backend: LossBackend, call: LossCall) -> Tensor:
    """The loss in fp32 or better. It waits for the device once, to learn which tokens have labels."""
    rows = labelled_rows(call)
    loss = run_on_all_tokens(backend, select_rows(call, rows))
    return scatter_rows(loss, rows, call.labels.shape[0]) if loss.ndim else loss


def select_rows(call: LossCall, rows: Tensor | None) -> LossCall:
    if rows is None:
        return call
    return call._replace(hidden=call.hidden.index_select(0, rows), labels=call.labels[rows])


def scatter_rows(values: Tensor, rows: Tensor | None, tokens: int) -> Tensor:
    return (
        values if rows is None else values.new_zeros(tokens, *values.shape[1:]).index_copy_(0, rows, values)
    )


def labelled_rows(call: LossCall) -> Tensor | None:
    """None stands for all of them."""
    if call.labels.is_meta or devices.is_capturing(call.labels.device):
        return None
    labels = call.labels.cpu()
    rows = (labels != call.ignore_index).nonzero()[:, 0]
    if not len(rows):
        # One token keeps the loss connected to its inputs, whose gradients are then zero.
        return call.labels.new_zeros(1)
    vocabulary = call.weight.shape[0]
    for label in map(int, labels[rows].aminmax()):
        if not 0 <= label < vocabulary:
            raise IndexError(
                f"labels holds {label}, which is neither in the vocabulary of {vocabulary} "
                f"nor the ignore_index, {call.ignore_index}"
            )
    return None if is_dense(len(rows), len(labels)) else rows.to(call.labels.device)


def is_dense(labelled: int, tokens: int) -> bool:
    return labelled > _DENSE_SHARE * tokens


def run_on_all_tokens(backend: LossBackend, call: LossCall) -> Tensor:
    """It does not wait for the device."""
    inputs = call.hidden, call.weight, call.bias
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _Loss.apply(*inputs, backend, call)
    return backend.forward(call, (False, False, False))[0]


def differentiates_in_forward(call: LossCall) -> bool:
    """Gradients made before the loss's own is known would underflow in fp16, which relies on a loss scale."""
    return call.reduction != "none" and call.hidden.dtype != torch.float16


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, backend: LossBackend, call: LossCall
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, call.labels)
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.options = backend, call[4:]
        if not differentiates_in_forward(call):
            ctx.gradients = None
            return backend.forward(call, (False, False, False))[0]
        loss, ctx.gradients = backend.forward(call, ctx.needs_input_grad[:3])
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # Autograd takes these over without a copy, so a second backward pass computes them again.
        gradients, ctx.gradients = ctx.gradients, None
        if grad is None:
            return (None,) * 5
        call, wanted = LossCall(*ctx.saved_tensors, *ctx.options), ctx.needs_input_grad[:3]
        if needs_plain_backward(grad):
            # These are rare, so autograd over all the logits serves them.
            gradients = plain_gradients(functools.partial(_formula, call), call[:3], grad)
        elif gradients is None:
            gradients = ctx.backend.backward(call, grad, wanted)
        else:
            for gradient in gradients:
                if gradient is not None:
                    ctx.backend.scale(gradient, grad)
        return *gradients, None, None


def _formula(call: LossCall, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return reference_loss(call._replace(hidden=hidden, weight=weight, bias=bias))

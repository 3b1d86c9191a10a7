"""The loss as an op that ``torch.compile`` does not look into, lest it hold all the logits."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from rocm_accel import registry
from rocm_accel.ops.loss.call import LossCall
from rocm_accel.ops.loss.runner import differentiates_in_forward, labelled_rows, scatter_rows, select_rows
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.registry import DIRECT
from rocm_accel.routing import router

_LIBRARY = torch.library.Library("rocm_accel", "FRAGMENT")
_NAME = "rocm_accel::linear_cross_entropy"
#: It reads the labels on the CPU, which a replayed graph would not do again.
_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
# It gives the loss and then the wanted gradients or, given the loss's own gradient, those alone.
_LIBRARY.define(
    "linear_cross_entropy(Tensor? grad, bool[] wanted, Tensor hidden, Tensor weight, Tensor? bias, "
    "Tensor labels, int ignore_index, str reduction, float scale, float? softcap) -> Tensor[]",
    tags=_TAGS,
)


def run(call: LossCall) -> Tensor:
    is_early = torch.is_grad_enabled() and differentiates_in_forward(call)
    wanted = [is_early and x is not None and x.requires_grad for x in (call.hidden, call.weight, call.bias)]
    return torch.ops.rocm_accel.linear_cross_entropy(None, wanted, *call)[0]


@torch.library.impl(_NAME, "CompositeExplicitAutograd", lib=_LIBRARY)
def _compute(grad: Tensor | None, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    whole = LossCall(*arguments)
    route = (router.choose if grad is None else router.find)(DIRECT, "loss", (whole,))
    # Autograd is off inside an op, so the plain PyTorch that serves a fallback brings its own gradients.
    backend = route.backend or registry.backend("loss", "torch")
    rows, tokens = labelled_rows(whole), whole.labels.shape[0]
    call = select_rows(whole, rows)
    if grad is None:
        loss, gradients = backend.forward(call, tuple(wanted))
        results = [scatter_rows(loss, rows, tokens) if loss.ndim else loss]
    else:
        grad = grad[rows] if grad.ndim and rows is not None else grad
        results, gradients = [], backend.backward(call, grad, tuple(wanted))
    grad_hidden = gradients[0] if gradients[0] is None else scatter_rows(gradients[0], rows, tokens)
    return results + [x for x in (grad_hidden, *gradients[1:]) if x is not None]


@torch.library.register_fake(_NAME, lib=_LIBRARY)
def _fake(grad: Tensor | None, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    call = LossCall(*arguments)
    shape = call.labels.shape if call.reduction == "none" else ()
    results = [call.hidden.new_empty(shape, dtype=working_dtype(call.hidden.dtype))] if grad is None else []
    return results + [x.new_empty(x.shape) for x in itertools.compress(arguments, wanted)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call, gradients = LossCall(*inputs[2:]), output[1:]
    ctx.options, ctx.has_gradients = call[4:], bool(gradients)
    ctx.wanted = [x is not None and x.requires_grad for x in call[:3]]
    ctx.save_for_backward(*(gradients or call[:4]))


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    if ctx.has_gradients:
        found = iter([(x.to(grads[0].dtype) * grads[0]).to(x.dtype) for x in ctx.saved_tensors])
    else:
        op = torch.ops.rocm_accel.linear_cross_entropy
        found = iter(op(grads[0], ctx.wanted, *ctx.saved_tensors, *ctx.options))
    return None, None, *(next(found) if is_wanted else None for is_wanted in ctx.wanted), *[None] * 5


torch.library.register_autograd(_NAME, _backward, setup_context=_save, lib=_LIBRARY)

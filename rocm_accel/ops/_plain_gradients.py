"""Gradients in plain PyTorch, for a backward pass that is itself differentiated or batched."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _reference
from .._attention_call import AttentionCall
from ._interception import why_intercepted


def is_batched(gradient: Tensor) -> bool:
    """Such a gradient has no memory of its own to hand to a kernel."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient) or why_intercepted((gradient,)) is not None


def attention_gradients(
    calls: Sequence[AttentionCall],
    sinks: Tensor | None,
    grad_outs: Sequence[Tensor],
    inputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """For ``inputs``, from which the calls' tensors were cut with gradients on."""
    if calls[0].dropout:
        raise RuntimeError("rocm_accel: attention with dropout has no second or batched derivative")
    dtype = _reference.working_dtype(calls[0].query.dtype)
    outs = [_reference.attention(call, sinks, dtype=dtype)[0].to(call.query.dtype) for call in calls]
    learning = [x for x in inputs if x is not None and x.requires_grad]
    gradients = iter(torch.autograd.grad(outs, learning, grad_outs, create_graph=True))
    return [next(gradients) if x is not None and x.requires_grad else None for x in inputs]

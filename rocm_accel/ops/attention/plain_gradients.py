"""Gradients in plain PyTorch, for a backward pass that is itself differentiated or batched."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product, zip_longest

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, AttentionResult
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.precision import working_dtype


def own_input(tensor: Tensor) -> Tensor:
    """A view that takes a gradient. Without it, a tensor given twice is credited with both paths twice."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def attention_gradients(
    calls: Sequence[AttentionCall],
    sinks: Tensor | None,
    grad_outs: Sequence[Tensor],
    inputs: Sequence[Tensor | None],
    kept: Sequence[Tensor] = (),
) -> list[Tensor | None]:
    """For ``inputs``, from which the calls' tensors were cut with gradients on. Dropout needs ``kept``."""
    dtype = working_dtype(calls[0].query.dtype)
    outs = [
        reference_attention(call, sinks, dtype=dtype, kept=its_kept)[0].to(call.query.dtype)
        for call, its_kept in zip_longest(calls, kept)
    ]
    learning = [x for x in inputs if x is not None and x.requires_grad]
    gradients = iter(torch.autograd.grad(outs, learning, grad_outs, create_graph=True))
    return [next(gradients) if x is not None and x.requires_grad else None for x in inputs]


@torch.no_grad()
def kept_by_dropout(backend: AttentionBackend, call: AttentionCall, result: AttentionResult) -> Tensor:
    """Which weights a kernel kept, laid out as the reference takes them.

    No kernel tells, but for an output gradient of one 1, the values' gradient is that query's weights.
    Each channel and key head can ask for another query at once.
    """
    heads, channels = result.out.shape[-2:]
    group, device = heads // call.key.shape[-2], result.out.device
    lengths = call.segments.query_lengths if call.segments else [call.query.shape[1]]
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
    kept = result.out.new_empty((*call.key.shape[:-2], heads, max(lengths)), dtype=torch.bool)
    for member, first in product(range(group), range(0, max(lengths), channels)):
        asking = torch.zeros_like(result.out)
        asking[..., member::group, :] = positions[:, None, None] == first + torch.arange(
            channels, device=device
        )
        weights = backend.backward(call, result, asking, False).value
        kept[..., member::group, first : first + channels] = weights[..., : max(lengths) - first] != 0
    return kept

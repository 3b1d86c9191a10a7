"""Attention's launches in plain PyTorch, for a backward pass that no kernel can serve."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product, zip_longest
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import AttentionCall, AttentionResult
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.shared.precision import working_dtype


def plain_outputs(
    calls: Sequence[AttentionCall], sinks: Tensor | None, kept: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Gives each launch's output. With dropout, ``kept`` says which weights are left."""
    dtype = working_dtype(calls[0].query.dtype)
    return [
        reference_attention(call, sinks, dtype=dtype, kept=its_kept)[0].to(call.query.dtype)
        for call, its_kept in zip_longest(calls, kept)
    ]


@torch.no_grad()
def kept_by_dropout(backend: Any, call: AttentionCall, result: AttentionResult) -> Tensor:
    """Finds which weights a kernel kept, laid out as the reference takes them.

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

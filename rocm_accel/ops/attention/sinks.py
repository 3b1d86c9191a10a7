"""Attention sinks on any kernel that returns its log-sum-exp.

A sink is one more logit in the softmax, with no value. It scales the output and raises the log-sum-exp.
Given those two, the kernel's ordinary backward is exact for the queries, keys and values.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import AttentionResult


def sink_logits(sinks: Tensor, dtype: torch.dtype) -> Tensor:
    """Makes them finite. Minus infinity switches a sink off but gives NaN for a query that sees no key."""
    return sinks.to(dtype).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)


def add_sinks(result: AttentionResult, sinks: Tensor) -> AttentionResult:
    logits = sink_logits(sinks, result.lse.dtype)[:, None]
    # This is exp(lse - new lse), but finite for the infinite lse that some kernels give an empty row.
    share = torch.sigmoid(result.lse - logits).transpose(-1, -2)[..., None]
    # This is not in place, since a selective checkpoint may have kept the kernel's output.
    out = torch.mul(result.out, share, out=torch.empty_like(result.out))
    return AttentionResult(out, torch.logaddexp(result.lse, logits), result.state)


def sink_gradient(
    result: AttentionResult, sinks: Tensor, grad_out: Tensor, alignment: Tensor | None
) -> Tensor:
    lse = result.lse
    # A sink's weight is at most 1, but the log-sum-exp of a huge one may have been rounded to below it.
    weight = (sink_logits(sinks, lse.dtype)[:, None] - lse).clamp(max=0).exp()
    if alignment is None:
        alignment = (grad_out.to(lse.dtype) * result.out).sum(-1).transpose(-1, -2)
    return -(weight * alignment).sum(-1).reshape(-1, sinks.shape[0]).sum(0)

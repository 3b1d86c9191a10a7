"""Attention in plain, differentiable PyTorch. In float64 it is the standard for every back end."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.ops.attention.sinks import sink_logits
from rocm_accel.system import devices


def reference_attention(
    call: AttentionCall,
    sinks: Tensor | None = None,
    *,
    top_left: bool = False,
    dtype: torch.dtype = torch.float64,
    kept: Tensor | None = None,
    soft_cap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Gives the output and log-sum-exp in ``dtype``, for any lengths. A query that sees no key gets zeros.

    ``kept`` fixes what dropout leaves: for each key and query head, a boolean for each query of its sequence.
    """
    if devices.is_autocasting(call.query.device):
        with torch.autocast(call.query.device.type, enabled=False):
            return reference_attention(
                call, sinks, top_left=top_left, dtype=dtype, kept=kept, soft_cap=soft_cap
            )
    if call.segments is None:
        return _dense_attention(call, sinks, top_left, dtype, kept, soft_cap)
    outs, lses = [], []
    for queries, keys in call.segments.ranges():
        query = call.query[None, queries.start : queries.stop]
        key, value = (x[None, keys.start : keys.stop] for x in (call.key, call.value))
        one = call._replace(query=query, key=key, value=value)
        its_kept = None if kept is None else kept[None, keys.start : keys.stop, :, : len(queries)]
        out, lse = _dense_attention(one, sinks, top_left, dtype, its_kept, soft_cap)
        outs.append(out[0])
        lses.append(lse[0])
    return torch.cat(outs), torch.cat(lses, dim=-1)


def attention_scores(
    call: AttentionCall, dtype: torch.dtype, top_left: bool = False, soft_cap: float = 0.0
) -> Tensor:
    """Gives the [batch, heads, queries, keys] scores of a dense call, with -inf where a key is hidden."""
    query, key = call.query.to(dtype), call.key.to(dtype)
    key = key.repeat_interleave(query.shape[2] // key.shape[2], dim=2)
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * call.scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if call.bias is not None:
        scores = scores + call.bias.to(dtype)
    queries, keys = scores.shape[-2:]
    positions = torch.arange(queries, device=scores.device) + (0 if top_left else keys - queries)
    return scores.masked_fill(~call.window.visible(positions, keys), -torch.inf)


def _dense_attention(
    call: AttentionCall,
    sinks: Tensor | None,
    top_left: bool,
    dtype: torch.dtype,
    kept: Tensor | None,
    soft_cap: float,
) -> tuple[Tensor, Tensor]:
    scores = attention_scores(call, dtype, top_left, soft_cap)
    # One more column holds the sink. Without one, it only keeps the rows that see no key finite.
    is_empty = scores.isneginf().all(-1, keepdim=True)
    if sinks is None:
        extra = scores.new_full(is_empty.shape, torch.finfo(dtype).min).where(is_empty, -torch.inf)
    else:
        extra = sink_logits(sinks, dtype)[:, None, None].expand(is_empty.shape)
    scores = torch.cat((scores, extra), dim=-1)
    weights = scores.softmax(-1)[..., :-1]
    if kept is None:
        weights = torch.nn.functional.dropout(weights, call.dropout)
    else:
        weights = weights * kept.permute(0, 2, 3, 1) / (1 - call.dropout)
    value = call.value.to(dtype).repeat_interleave(call.query.shape[2] // call.value.shape[2], dim=2)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value), scores.logsumexp(-1)

"""Attention in plain, differentiable PyTorch. In float64 it is the standard for every back end."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention import ranges
from rocm_accel.ops.attention.call import FULL, AttentionCall
from rocm_accel.ops.attention.sinks import sink_logits
from rocm_accel.system import devices

#: A call with ranges takes this many queries at a time, with just the keys that they see.
_QUERY_BLOCK = 1024


def reference_attention(
    call: AttentionCall,
    sinks: Tensor | None = None,
    *,
    top_left: bool = False,
    dtype: torch.dtype = torch.float64,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives the output and log-sum-exp in ``dtype``, for any lengths. A query that sees no key gets zeros.

    ``kept`` fixes what dropout leaves: for each key and query head, a boolean for each query of its sequence.
    """
    if devices.is_autocasting(call.query.device):
        with torch.autocast(call.query.device.type, enabled=False):
            return reference_attention(call, sinks, top_left=top_left, dtype=dtype, kept=kept)
    if call.ranges is not None:
        return _ranged_attention(call, call.ranges, sinks, dtype)
    if call.segments is None:
        return _dense_attention(call, sinks, top_left, dtype, kept)
    outs, lses = [], []
    for queries, keys in call.segments.ranges():
        query = call.query[None, queries.start : queries.stop]
        key, value = (x[None, keys.start : keys.stop] for x in (call.key, call.value))
        one = call._replace(query=query, key=key, value=value)
        its_kept = None if kept is None else kept[None, keys.start : keys.stop, :, : len(queries)]
        out, lse = _dense_attention(one, sinks, top_left, dtype, its_kept)
        outs.append(out[0])
        lses.append(lse[0])
    return torch.cat(outs), torch.cat(lses, dim=-1)


def attention_scores(call: AttentionCall, dtype: torch.dtype, top_left: bool = False) -> Tensor:
    """Gives the [batch, heads, queries, keys] scores of a dense call, with -inf where a key is hidden."""
    query, key = call.query.to(dtype), call.key.to(dtype)
    key = key.repeat_interleave(query.shape[2] // key.shape[2], dim=2)
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * call.scale
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.uncut is not None and call.uncut.is_flat:
        scores = scores - scores.detach()
    if call.bias is not None:
        scores = scores + call.bias.to(dtype)
    queries, keys = scores.shape[-2:]
    positions = torch.arange(queries, device=scores.device) + (0 if top_left else keys - queries)
    return scores.masked_fill(~call.window.visible(positions, keys), -torch.inf)


def _ranged_attention(
    call: AttentionCall, table: Tensor, sinks: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    query, key, value = (x if x.ndim == 4 else x[None] for x in call[:3])
    queries, results = query.shape[1], []
    for start in range(0, queries, _QUERY_BLOCK):
        rows, columns = slice(start, min(start + _QUERY_BLOCK, queries)), slice(None)
        if queries > _QUERY_BLOCK and not devices.is_capturing(table.device):
            first, end = table[:, 0, rows], table[:, 1, rows]
            columns = slice(int(first.where(first < end, key.shape[1]).min()), int(end.max()))
        is_seen = ranges.visible(table, queries, rows, columns)[:, None]
        bias = torch.zeros_like(is_seen, dtype=dtype).masked_fill(~is_seen, -torch.inf)
        part = call._replace(query=query[:, rows], key=key[:, columns], value=value[:, columns])
        results.append(_dense_attention(part._replace(window=FULL, bias=bias), sinks, False, dtype, None))
    out, lse = (
        torch.cat(parts, axis) for parts, axis in zip(zip(*results, strict=True), (1, 2), strict=True)
    )
    return (out, lse) if call.query.ndim == 4 else (out[0], lse[0])


def _dense_attention(
    call: AttentionCall, sinks: Tensor | None, top_left: bool, dtype: torch.dtype, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    scores = attention_scores(call, dtype, top_left)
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

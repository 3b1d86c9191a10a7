"""Both ops as the textbook writes them. They share no code with the library's own reference."""

from itertools import pairwise

import torch


def rotate(x, cos, sin, interleaved=False, width=None):
    """``cos`` and ``sin`` broadcast against ``x``, with one column for each channel or each pair."""
    width = width or x.shape[-1]
    if cos.shape[-1] != width:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat((t, t), -1) for t in (cos, sin))
    part = x[..., :width]
    if interleaved:
        turned = torch.stack((-part[..., 1::2], part[..., 0::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-part[..., width // 2 :], part[..., : width // 2]), -1)
    return torch.cat((part * cos.to(x.dtype) + turned * sin.to(x.dtype), x[..., width:]), -1)


def local_positions(length, cp_size=1, cp_rank=0):
    if cp_size == 1:
        return torch.arange(length)
    chunks = torch.arange(length * cp_size).view(2 * cp_size, length // 2)
    return torch.cat((chunks[cp_rank], chunks[-1 - cp_rank]))


def visible(queries, keys, causal=False, window=None, align="bottom_right"):
    distance = (
        torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * (align == "bottom_right")
    )
    before, after = window or (None, None)
    after = 0 if causal else after
    return (distance >= -(10**9 if before is None else before)) & (
        distance <= (10**9 if after is None else after)
    )


def attend(q, k, v, seen=None, *, bias=None, sinks=None, scale=None, softcap=None, dropout=0, **mask):
    """[batch, length, heads, channels], in the tensors' own dtype. Nothing is ever dropped."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    seen = (visible(q.shape[1], k.shape[1], **mask) if seen is None else seen).to(q.device)
    if bias is not None:
        seen, scores = seen & bias.isfinite(), scores + bias.nan_to_num(neginf=0.0)
    scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
    if sinks is not None:
        sinks = sinks.clamp(min=torch.finfo(sinks.dtype).min)
        scores = torch.cat((scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)), -1)
    weights = scores.softmax(-1)[..., : k.shape[1]] * seen
    return (weights @ v.transpose(1, 2)).transpose(1, 2)


def attend_packed(q, k, v, query_bounds, key_bounds, **options):
    parts = zip(pairwise(query_bounds), pairwise(key_bounds), strict=True)
    return torch.cat(
        [attend(q[None, a:b], k[None, c:d], v[None, c:d], **options)[0] for (a, b), (c, d) in parts]
    )

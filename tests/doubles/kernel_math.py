"""What the doubles of attention kernels compute, and how they fail."""

import math

import torch


class Fault(BaseException):
    """A crash or memory corruption. Vetting cannot catch these, so it is no ``Exception``."""


def require(condition, fault):
    if not condition:
        raise Fault(fault)


def new_random_state(dropout):
    return torch.randint(2**30, (2,)) if dropout else torch.zeros(2, dtype=torch.long)


def _scores(q, k, seen, bias, scale, dropout, state):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * scale + (0 if bias is None else bias)
    generator = torch.Generator().manual_seed(int(state[0]) + int(state[1]) if dropout else 0)
    kept = (torch.rand(scores.shape, generator=generator) >= dropout) / (1 - dropout)
    return scores.masked_fill(~seen, -math.inf), kept


def forward(q, k, v, seen, scale, bias=None, dropout=0.0, state=None):
    scores, kept = _scores(q, k, seen, bias, scale, dropout, state)
    lse = scores.logsumexp(-1).nan_to_num(neginf=math.inf)
    values = v.float().repeat_interleave(q.shape[2] // v.shape[2], 2)
    out = torch.einsum("bhqk,bkhd->bqhd", (scores - lse[..., None]).exp() * kept, values)
    return out.to(q.dtype).contiguous(), lse


def backward(q, k, v, grad, out, lse, seen, scale, bias=None, dropout=0.0, state=None):
    """From the saved output and log-sum-exp, as a real kernel works."""
    scores, kept = _scores(q, k, seen, bias, scale, dropout, state)
    weights = (scores - lse[..., None]).exp()
    group, grad = q.shape[2] // k.shape[2], grad.float()
    keys, values = (x.float().repeat_interleave(group, 2) for x in (k, v))
    delta = (grad * out).sum(-1).transpose(1, 2)[..., None]
    grad_scores = weights * (torch.einsum("bqhd,bkhd->bhqk", grad, values) * kept - delta)
    grad_q = torch.einsum("bhqk,bkhd->bqhd", grad_scores, keys) * scale
    grad_k = torch.einsum("bhqk,bqhd->bkhd", grad_scores, q.float()) * scale
    grad_v = torch.einsum("bhqk,bqhd->bkhd", weights * kept, grad)
    grad_k, grad_v = (x.unflatten(2, (-1, group)).sum(3) for x in (grad_k, grad_v))
    return tuple(x.to(q.dtype) for x in (grad_q, grad_k, grad_v, grad_scores))

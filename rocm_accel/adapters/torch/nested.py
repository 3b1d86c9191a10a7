"""SDPA on nested tensors, which are [batch, heads, length*, channels]. They run as packed sequences."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.torch import HOST
from rocm_accel.adapters.torch.arguments import MISFIT, Sdpa, leave
from rocm_accel.ops.attention import runner
from rocm_accel.ops.attention.cu_seqlens import Sequences
from rocm_accel.ops.shared.precision import autocast
from rocm_accel.system import devices


def is_jagged(call: Sdpa) -> bool:
    return call.attn_mask is None and all(
        x.layout == torch.jagged and x.ndim == 4 and not isinstance(x.shape[2], int) for x in call[:3]
    )


def run_jagged(call: Sdpa) -> Tensor | None:
    jagged_tensors: Any = call[:3]
    query, key, value = (x.transpose(1, 2) for x in jagged_tensors)
    if any(x.lengths() is not None for x in (query, key, value)):
        return leave("a jagged tensor has holes")
    if call.is_causal and query.shape[1] != key.shape[1]:
        return leave("torch's kernels disagree on is_causal where queries and keys may differ in length")
    if key.shape[1] != value.shape[1]:
        return leave("the keys and values of a jagged call have offsets of their own")
    if devices.is_capturing(query.device):
        return leave("the offsets of a jagged tensor cannot be read during graph capture")
    packed = autocast(query.values(), key.values(), value.values())
    bounds = query.offsets().cpu(), key.offsets().cpu()
    if any(ends[0] or ends[-1] != len(x) for ends, x in zip(bounds, packed, strict=False)):
        return leave("a jagged tensor's offsets do not cover its values")
    if (out := _run(Sdpa._make((*packed, *call[3:])), *bounds)) is None:
        return None
    shortest, longest = map(int, bounds[0].diff().aminmax())
    jagged = torch.nested.nested_tensor_from_jagged(
        out, query.offsets(), min_seqlen=shortest, max_seqlen=longest
    )
    return jagged.transpose(1, 2)


def run_strided(call: Sdpa) -> Tensor | None:
    """torch's math kernel gets jagged tensors in this form too."""
    if call.attn_mask is not None or call.is_causal or not all(x.is_nested and x.ndim == 4 for x in call[:3]):
        return leave(MISFIT)
    rows = [[row.transpose(0, 1) for row in x.unbind()] for x in call[:3]]
    queries, keys, values = ([len(row) for row in each] for each in rows)
    if keys != values or any(len({row.shape[1:] for row in each}) != 1 for each in rows):
        return leave(MISFIT)
    packed = [torch.cat(each) for each in rows]
    bounds = (torch.tensor([0, *accumulate(lengths)], device="cpu") for lengths in (queries, keys))
    if (out := _run(Sdpa._make((*packed, *call[3:])), *bounds)) is None:
        return None
    return torch.nested.as_nested_tensor([row.transpose(0, 1) for row in out.split(queries)])


def _run(call: Sdpa, cu_queries: Tensor, cu_keys: Tensor) -> Tensor | None:
    """The call's tensors are [tokens, heads, channels]."""
    query, key, value = call[:3]
    fits = (
        call.dtypes_fit()
        and 0 not in (*query.shape, *value.shape)
        and len(cu_queries) == len(cu_keys)
        and key.shape == (*value.shape[:2], query.shape[2])
        and call.heads_fit(query.shape[1], key.shape[1])
    )
    if not fits:
        return leave(MISFIT)
    whole = call.on(query, key, value)
    out = runner.run(HOST, whole, Sequences(whole, cu_queries, cu_keys, top_left=True))
    return out if isinstance(out, Tensor) else None

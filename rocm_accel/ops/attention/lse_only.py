"""Attention for hosts that do their own autograd, and keep only the output and its log-sum-exp.

The backward is valid for any such pair, including one that the host has merged from several calls.
There is no dropout, because its random state would have nowhere to go.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from rocm_accel.ops.attention import launches
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.ops.attention.schedules import Launch, Schedule
from rocm_accel.ops.attention.tokens import take
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.system.bounded_cache import BoundedCache

#: A seed or an offset has this size. Anything larger may depend on the inputs, so a forward remakes it.
_RANDOM_STATE_SIZE = 2
#: Backward kernels want a random state even without dropout, and then never read it.
_idle_states = BoundedCache(256)


def forward(
    backend: AttentionBackend, schedule: Schedule, whole: AttentionCall, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Gives the output, and the log-sum-exp as [batch, heads, queries] or [heads, tokens]."""
    launchers = [backend.forward] * len(schedule.launches)
    attend = launches.bind_forward(launchers, schedule, whole, backend.takes_sinks)
    out, results = attend(*whole[:3], whole.bias, sinks, whole.ranges)
    for launch, result in zip(schedule.launches, results, strict=True):
        if all(x.numel() <= _RANDOM_STATE_SIZE for x in result.state):
            _idle_states.keep(_state_key(backend, whole, launch), result.state)
    *batch, queries, heads, _ = out.shape
    first = schedule.launches[0].queries if schedule.launches else None
    if isinstance(first, range) and first == range(queries):
        return out, results[0].lse
    # It is finite, so that merging two statistics of a query that sees no key gives no NaN.
    dtype = working_dtype(out.dtype)
    lse = out.new_full((*batch, heads, queries), torch.finfo(dtype).min, dtype=dtype)
    for launch, result in zip(schedule.launches, results, strict=True):
        if isinstance(launch.queries, Tensor):
            lse.index_copy_(-1, launch.queries, result.lse)
        elif launch.queries.step > 0:
            take(lse, launch.queries, -1).copy_(result.lse)
        else:
            take(lse, launch.queries[::-1], -1).copy_(result.lse.flip(-1))
    return out, lse


def backward(
    backend: AttentionBackend,
    schedule: Schedule,
    whole: AttentionCall,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Gives the gradients of query, key, value, bias and sinks."""
    statistics = []
    for launch in schedule.launches:
        state = _idle_states.get(_state_key(backend, whole, launch))
        if state is None:
            state = backend.forward(launches.cut(whole, launch)).state
        statistics.append((take(lse, launch.queries, -1), state))
    return launches.backward(
        backend, schedule, whole, out, statistics, grad_out, whole.bias is not None, sinks
    )


def _state_key(backend: AttentionBackend, whole: AttentionCall, launch: Launch) -> Hashable:
    query, segments = whole.query, launch.segments
    return (
        *(backend, query.device, query.dtype, query.shape, whole.value.shape, whole.bias is None),
        *(launch.window, len(launch.queries), len(launch.keys)),
        segments and (tuple(segments.query_lengths), tuple(segments.key_lengths)),
    )

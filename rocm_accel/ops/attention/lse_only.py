"""Attention for hosts that do their own autograd, and keep only the output and its log-sum-exp.

The backward is valid for any such pair, including one that the host has merged from several calls.
There is no dropout, because its random state would have nowhere to go.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

import torch
from torch import Tensor

from rocm_accel.ops.attention import runner
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.ops.attention.schedules import Launch, Schedule
from rocm_accel.ops.attention.tokens import take
from rocm_accel.ops.shared.precision import working_dtype

_MAX_STATES = 256
#: A seed or an offset. Anything larger may depend on the inputs, and is made again by a forward.
_RANDOM_STATE_SIZE = 2
#: Backward kernels want a random state even without dropout, and then never read it.
_idle_states: OrderedDict[Hashable, tuple[Tensor, ...]] = OrderedDict()


def forward(
    backend: AttentionBackend, schedule: Schedule, whole: AttentionCall, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as [batch, heads, queries] or [heads, tokens]."""
    out, results = runner.forward(backend, schedule, whole, sinks)
    for launch, result in zip(schedule.launches, results, strict=True):
        if all(x.numel() <= _RANDOM_STATE_SIZE for x in result.state):
            _idle_states[_state_key(backend, whole, launch)] = result.state
            if len(_idle_states) > _MAX_STATES:
                _idle_states.popitem(last=False)

    *batch, queries, heads, _ = out.shape
    first = schedule.launches[0].queries if schedule.launches else None
    if isinstance(first, range) and first == range(queries):
        return out, results[0].lse
    # Finite, so that merging two statistics of a query that sees no key gives no NaN.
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
    """Gradients of query, key, value, bias and sinks."""
    statistics = []
    for launch in schedule.launches:
        state = _idle_states.get(_state_key(backend, whole, launch))
        if state is None:
            state = backend.forward(runner.cut(whole, launch)).state
        statistics.append((take(lse, launch.queries, -1), state))
    return runner.backward(backend, schedule, whole, out, statistics, grad_out, whole.bias is not None, sinks)


def _state_key(backend: AttentionBackend, whole: AttentionCall, launch: Launch) -> Hashable:
    query, segments = whole.query, launch.segments
    return (
        *(backend, query.device, query.dtype, query.shape, whole.value.shape, whole.bias is None),
        *(launch.window, len(launch.queries), len(launch.keys)),
        segments and (tuple(segments.query_lengths), tuple(segments.key_lengths)),
    )

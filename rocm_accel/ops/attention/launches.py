"""Cutting a call into the launches of its schedule, and putting their results together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import FULL, AttentionCall, AttentionResult
from rocm_accel.ops.attention.schedules import Launch, Schedule
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.ops.attention.sinks import add_sinks, sink_gradient
from rocm_accel.ops.attention.tokens import assemble, take, taker

#: Each launch's log-sum-exp and state.
Statistics = Sequence[tuple[Tensor, tuple[Tensor, ...]]]
#: It runs the kernel of one launch.
Attend = Callable[[AttentionCall], AttentionResult]


class ScheduledCall(NamedTuple):
    """All of a host's call. The tensors are uncut, and have no batch axis if the schedule is packed."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    ranges: Tensor | None
    schedule: Schedule
    scale: float
    dropout: float
    softcap: float

    def whole(self) -> AttentionCall:
        options = self.bias, self.dropout, self.softcap, None, self.ranges
        return AttentionCall(self.query, self.key, self.value, self.scale, FULL, None, *options)


def for_schedule(whole: AttentionCall, schedule: Schedule) -> AttentionCall:
    """Flattens the call if the schedule is packed, since its token numbers run through the whole batch."""
    if not schedule.packed or whole.query.ndim == 3:
        return whole
    query, key, value = whole.query.flatten(0, 1), whole.key.flatten(0, 1), whole.value.flatten(0, 1)
    return AttentionCall(query, key, value, *whole[3:])


@unseen
def outline(whole: AttentionCall, launch: Launch) -> AttentionCall:
    """Gives a launch's call as far as routing needs it, without copying a token."""
    query, key, value = whole.query, whole.key, whole.value
    if launch.segments is None and launch.uncut is None:
        query = take(query, range(len(launch.queries)))
        key, value = (take(x, range(len(launch.keys))) for x in (key, value))
    return _launched(whole, launch, query, key, value, whole.bias)


def cut(whole: AttentionCall, launch: Launch) -> AttentionCall:
    bias = None if whole.bias is None else _cut_bias(whole.bias, launch)
    query, key, value = (
        take(whole.query, launch.queries),
        take(whole.key, launch.keys),
        take(whole.value, launch.keys),
    )
    return _launched(whole, launch, query, key, value, bias)


def _launched(
    whole: AttentionCall, launch: Launch, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> AttentionCall:
    options = bias, whole.dropout, whole.softcap, launch.uncut, whole.ranges
    return AttentionCall(query, key, value, whole.scale, launch.window, launch.segments, *options)


def _cut_bias(bias: Tensor, launch: Launch) -> Tensor:
    return take(take(bias, launch.queries, -2), launch.keys, -1)


def bind_forward(
    launchers: Sequence[Attend], schedule: Schedule, whole: AttentionCall, takes_sinks: bool
) -> Callable[..., tuple[Tensor, list[AttentionResult]]]:
    """The function takes the tensors of a ``ScheduledCall``. It gives the output and each launch's part."""
    queries, keys, scale, dropout = whole.query.shape[-3], whole.key.shape[-3], whole.scale, whole.dropout
    softcap = whole.softcap
    steps = [
        (launcher, launch, taker(launch.queries, queries), taker(launch.keys, keys))
        for launcher, launch in zip(launchers, schedule.launches, strict=True)
    ]

    def forward(query: Tensor, key: Tensor, value: Tensor, bias: Any, sinks: Any, ranges: Any) -> Any:
        results, parts = [], []
        for launcher, launch, take_queries, take_keys in steps:
            q = query if take_queries is None else take_queries(query)
            k, v = (key, value) if take_keys is None else (take_keys(key), take_keys(value))
            its_bias = None if bias is None else _cut_bias(bias, launch)
            options = its_bias, dropout, softcap, launch.uncut, ranges, sinks if takes_sinks else None
            result = launcher(AttentionCall(q, k, v, scale, launch.window, launch.segments, *options))
            results.append(result if sinks is None or takes_sinks else add_sinks(result, sinks))
            parts.append((launch.queries, results[-1].out))
        return assemble(parts, query, value.shape[-1], overlap=False), results

    return forward


def backward(
    backend: Any,
    schedule: Schedule,
    whole: AttentionCall,
    out: Tensor,
    statistics: Statistics,
    grad_out: Tensor,
    bias_learns: bool,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Gives the gradients of query, key, value, bias and sinks."""
    query, key, value, bias = whole.query, whole.key, whole.value, whole.bias
    grad_bias = bias.new_zeros(bias.shape) if bias_learns and bias is not None else None
    sink_parts, query_parts, key_parts, value_parts = [], [], [], []

    for launch, (lse, state) in zip(schedule.launches, statistics, strict=True):
        result = AttentionResult(take(out, launch.queries), lse, state)
        grad_part = take(grad_out, launch.queries)
        gradients = backend.backward(cut(whole, launch), result, grad_part, bias_learns)
        query_parts.append((launch.queries, gradients.query))
        key_parts.append((launch.keys, gradients.key))
        value_parts.append((launch.keys, gradients.value))
        if sinks is not None:
            sink_parts.append(sink_gradient(result, sinks, grad_part, gradients.alignment))
        if grad_bias is not None and gradients.bias is not None:
            _put_bias_gradient(grad_bias, launch, gradients.bias)

    return (
        assemble(query_parts, query, query.shape[-1], overlap=False),
        assemble(key_parts, key, key.shape[-1], overlap=True),
        assemble(value_parts, value, value.shape[-1], overlap=True),
        grad_bias,
        None if sinks is None else sum(sink_parts, torch.zeros_like(sinks)),
    )


def _put_bias_gradient(whole: Tensor, launch: Launch, part: Tensor) -> None:
    queries, keys = launch.queries, launch.keys
    assert isinstance(queries, range), "only dense schedules take a bias"
    assert isinstance(keys, range)
    if queries.step < 0:
        queries, keys, part = queries[::-1], keys[::-1], part.flip(-2, -1)
    take(take(whole, queries, -2), keys, -1).copy_(part)

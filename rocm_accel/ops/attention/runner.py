"""Running an attention schedule on a back end, with gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.attention import selective
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import CAUSAL, FULL, AttentionCall, AttentionResult
from rocm_accel.ops.attention.plain_gradients import kept_by_dropout, plain_outputs
from rocm_accel.ops.attention.schedules import Launch, Schedule
from rocm_accel.ops.attention.sinks import add_sinks, sink_gradient
from rocm_accel.ops.attention.tokens import add_up, assemble, take
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route
from rocm_accel.running.edit_watch import EditWatch
from rocm_accel.running.interception import foreign_mode, is_batched
from rocm_accel.running.plain_gradients import plain_gradients
from rocm_accel.system import devices

#: Kernels hold the scale in fp32 and multiply it further, so one near that type's least would become zero.
SMALLEST_SCALE = 1e-30
#: Each launch's log-sum-exp and state.
Statistics = Sequence[tuple[Tensor, tuple[Tensor, ...]]]


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors as torch's own attention would see them."""
    if not devices.is_autocasting(tensors[0].device):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)


def run(
    host: str,
    whole: AttentionCall,
    schedule: Schedule,
    sinks: Tensor | None = None,
    baseline: Baseline = Baseline.UNFUSED,
) -> Tensor | Route:
    """The output, or the route to the host's own code.

    ``whole`` holds the uncut tensors. Windows and lengths come from the schedule.
    """
    route = choose(host, whole, schedule, baseline)
    return route if route.backend is None else run_on(route.backend, whole, schedule, sinks)


def run_on(
    backend: AttentionBackend, whole: AttentionCall, schedule: Schedule, sinks: Tensor | None
) -> Tensor:
    call = for_schedule(whole, schedule)
    tensors = (call.query, call.key, call.value, call.bias, sinks)
    if torch.is_grad_enabled() and (
        any(x is not None and x.requires_grad for x in tensors) or selective.is_active()
    ):
        out = _Attention.apply(*tensors, backend, schedule, whole.scale, whole.dropout)
    else:
        out, _ = forward(backend, schedule, call, sinks)
    return out if call is whole else out.unflatten(0, whole.query.shape[:2])


def choose(host: str, whole: AttentionCall, schedule: Schedule | str, baseline: Baseline) -> Route:
    """Routes and counts the call. A string in the place of a schedule says why there is none."""
    if isinstance(schedule, str):
        return router.leave_or_raise(host, "attention", schedule)
    if not schedule.launches:
        return router.leave(host, "attention", "no query sees a key")
    if not whole.scale > SMALLEST_SCALE:
        # Kernels hide a key by giving it -inf, and scale the scores afterwards.
        fault = "all but zero" if whole.scale > 0 else "not positive"
        return router.leave_or_raise(host, "attention", f"the scale is {fault}")
    return router.choose(
        host, "attention", [outline(whole, launch) for launch in schedule.launches], baseline
    )


def for_schedule(whole: AttentionCall, schedule: Schedule) -> AttentionCall:
    """The call itself, or a flattened one: a packed schedule's token numbers run through the whole batch."""
    if not schedule.packed or whole.query.ndim == 3:
        return whole
    query, key, value = whole.query.flatten(0, 1), whole.key.flatten(0, 1), whole.value.flatten(0, 1)
    return AttentionCall(query, key, value, *whole[3:])


def outline(whole: AttentionCall, launch: Launch) -> AttentionCall:
    """A launch's call as far as routing needs it, without copying a token."""
    query, key, value = whole.query, whole.key, whole.value
    if launch.segments is None:
        query = take(query, range(len(launch.queries)))
        key, value = (take(x, range(len(launch.keys))) for x in (key, value))
    return AttentionCall(
        query, key, value, whole.scale, launch.window, launch.segments, whole.bias, whole.dropout
    )


def cut(whole: AttentionCall, launch: Launch) -> AttentionCall:
    bias = None if whole.bias is None else take(take(whole.bias, launch.queries, -2), launch.keys, -1)
    query, key, value = (
        take(whole.query, launch.queries),
        take(whole.key, launch.keys),
        take(whole.value, launch.keys),
    )
    return AttentionCall(query, key, value, whole.scale, launch.window, launch.segments, bias, whole.dropout)


def forward(
    backend: AttentionBackend, schedule: Schedule, whole: AttentionCall, sinks: Tensor | None
) -> tuple[Tensor, list[AttentionResult]]:
    results = [backend.forward(cut(whole, launch)) for launch in schedule.launches]
    if sinks is not None:
        results = [add_sinks(result, sinks) for result in results]
    parts = [(launch.queries, result.out) for launch, result in zip(schedule.launches, results, strict=True)]
    return assemble(parts, whole.query, whole.value.shape[-1], overlap=False), results


class _Attention(torch.autograd.Function):
    """Saves the uncut tensors and cuts them again, so padding costs no extra memory between the passes."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        backend: AttentionBackend,
        schedule: Schedule,
        scale: float,
        dropout: float,
    ) -> Tensor:
        whole = AttentionCall(query, key, value, scale, bias=bias, dropout=dropout)
        statistics: list[Tensor] = []

        def attend() -> Tensor:
            out, results = forward(backend, schedule, whole, sinks)
            statistics.extend(x for result in results for x in (result.lse, *result.state))
            ctx.state_sizes = [len(result.state) for result in results]
            return out

        # A recomputation that skipped a kernel with dropout would give later dropouts other random numbers.
        may_be_skipped = selective.is_active() and not dropout
        out = selective.as_sdpa(whole, _is_masked(whole, schedule), attend) if may_be_skipped else attend()
        # A recomputation that skips the kernels has no statistics to save, so the forward's are held.
        ctx.held, saved = (statistics, []) if may_be_skipped else ([], statistics)
        # A hook may edit the output in place. The backward then computes it again, which dropout rules out.
        returned = out.clone() if dropout else out.detach()
        ctx.edits = EditWatch(returned)
        ctx.save_for_backward(query, key, value, bias, sinks, out.data, *saved)
        ctx.backend, ctx.schedule, ctx.scale, ctx.dropout = backend, schedule, scale, dropout
        return returned

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, sinks, out, *rest = ctx.saved_tensors
        statistics = iter(ctx.held or rest)
        results = []
        for state_size in ctx.state_sizes:
            lse, *state = (next(statistics) for _ in range(1 + state_size))
            results.append((lse, tuple(state)))
        whole = AttentionCall(query, key, value, ctx.scale, bias=bias, dropout=ctx.dropout)
        if not ctx.dropout and ctx.edits.any():
            with torch.no_grad():
                out, _ = forward(ctx.backend, ctx.schedule, whole, sinks)
        if torch.is_grad_enabled() or is_batched(grad_out) or (not ctx.backend.is_aten and foreign_mode()):
            plain = _plain_backward(ctx, whole, sinks, out, results, grad_out)
            return *plain, *(None,) * 4
        bias_learns, sinks_learn = ctx.needs_input_grad[3:5]
        learning_sinks = sinks if sinks_learn else None
        gradients = backward(
            ctx.backend, ctx.schedule, whole, out, results, grad_out, bias_learns, learning_sinks
        )
        return (*gradients, None, None, None, None)


def _is_masked(whole: AttentionCall, schedule: Schedule) -> bool:
    """Whether SDPA would need a dense mask."""
    queries, _, window, _ = schedule.launches[0]
    is_cut = schedule.packed or len(queries) != whole.query.shape[1]
    return is_cut or whole.bias is not None or window not in (FULL, CAUSAL)


def backward(
    backend: AttentionBackend,
    schedule: Schedule,
    whole: AttentionCall,
    out: Tensor,
    statistics: Statistics,
    grad_out: Tensor,
    bias_learns: bool,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Gradients of query, key, value, bias and sinks."""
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
            sink_parts.append(sink_gradient(result, sinks, grad_part))
        if grad_bias is not None and gradients.bias is not None:
            _put_bias_gradient(grad_bias, launch, gradients.bias)

    return (
        assemble(query_parts, query, query.shape[-1], overlap=False),
        add_up(key_parts, key, schedule.repeats_keys),
        add_up(value_parts, value, schedule.repeats_keys),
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


def _plain_backward(
    ctx: Any, whole: AttentionCall, sinks: Tensor | None, out: Tensor, statistics: Statistics, grad: Tensor
) -> list[Tensor | None]:
    backend, launches = ctx.backend, ctx.schedule.launches
    kept = [
        kept_by_dropout(backend, cut(whole, launch), AttentionResult(take(out, launch.queries), *its_own))
        for launch, its_own in zip(launches, statistics, strict=True)
        if whole.dropout
    ]

    def formula(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, sinks: Tensor) -> list[Tensor]:
        call = whole._replace(query=query, key=key, value=value, bias=bias)
        return plain_outputs([cut(call, launch) for launch in launches], sinks, kept)

    grads = [take(grad, launch.queries) for launch in launches]
    return plain_gradients(formula, (*whole[:3], whole.bias, sinks), grads)

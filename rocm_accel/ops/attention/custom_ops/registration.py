"""What the attention ops share: a forward, a backward, and the back end that the forward chose for both.

Each forward takes query, key, value, bias and sinks, and then arguments that get no gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.attention import lse_only, runner
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.ops.attention.schedules import Schedule
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.op import Baseline
from rocm_accel.running.plain_gradients import plain_gradients
from rocm_accel.system import torch_internals

LIBRARY = torch.library.Library("rocm_accel", "DEF")
#: They read values on the CPU, which a replayed graph would not do again.
TAGS = tuple(getattr(torch.Tag, name) for name in ("cudagraph_unsafe",) if hasattr(torch.Tag, name))
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks"
_NO_BACKEND = -1
#: A forward fixes its backward, and names the back end to it by number.
_backends: dict[int, AttentionBackend] = {}

#: Without a back end: the output, in plain and differentiable PyTorch.
Fallback = Callable[[AttentionCall, Tensor | None], Tensor]
#: From the call and an op's other arguments: the host, its baseline, the schedule (or why there is none)
#: and the fallback.
Scheduler = Callable[..., tuple[str, Baseline, Schedule | str, Fallback]]


def define(name: str, other_arguments: str, scheduler: Scheduler) -> None:
    def forward(q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, scale: float, *rest: Any) -> Any:
        whole = AttentionCall(q, k, v, scale, bias=bias)
        return _forward(whole, sinks, *scheduler(whole, *rest))

    def backward(grad_out: Tensor, out: Tensor, lse: Tensor, route: Tensor, *arguments: Any) -> list[Tensor]:
        q, k, v, bias, sinks, scale, *rest = arguments
        whole = AttentionCall(q, k, v, scale, bias=bias)
        _, _, schedule, fallback = scheduler(whole, *rest)
        if (number := int(route)) == _NO_BACKEND or isinstance(schedule, str):
            gradients = _fallback_gradients(fallback, whole, sinks, grad_out)
        else:
            backend = _backends[number]
            gradients = _scheduled_gradients(backend, schedule, whole, sinks, out, lse, grad_out)
        inputs = [x for x in (q, k, v, bias, sinks) if x is not None]
        return [_plain(grad, x).view(x.shape) for grad, x in zip(gradients, inputs, strict=True)]

    signature = f"{_INPUTS}, float scale, {other_arguments}"
    results = "Tensor grad_out, Tensor out, Tensor lse, Tensor route"
    LIBRARY.define(f"{name}({signature}) -> (Tensor, Tensor, Tensor)", tags=TAGS)
    LIBRARY.define(f"{name}_backward({results}, {signature}) -> Tensor[]", tags=TAGS)
    for op, real, fake in ((name, forward, _fake_forward), (f"{name}_backward", backward, _fake_backward)):
        LIBRARY.impl(op, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"rocm_accel::{op}", fake, lib=LIBRARY)
    differentiate = _autograd_of(getattr(torch.ops.rocm_accel, f"{name}_backward").default, scheduler)
    torch.library.register_autograd(f"rocm_accel::{name}", differentiate, setup_context=_save, lib=LIBRARY)


def _forward(
    whole: AttentionCall,
    sinks: Tensor | None,
    host: str,
    baseline: Baseline,
    schedule: Schedule | str,
    fallback: Fallback,
) -> tuple[Tensor, Tensor, Tensor]:
    backend = runner.choose(host, whole, schedule, baseline).backend
    out_like, lse_like, _ = _fake_forward(whole.query, whole.key, whole.value, device="meta")
    if backend is None or isinstance(schedule, str):
        out, lse, number = fallback(whole, sinks), whole.query.new_zeros(lse_like.shape), _NO_BACKEND
    else:
        call = runner.for_schedule(whole, schedule)
        out, lse = lse_only.forward(backend, schedule, call, sinks)
        _backends[number := id(backend)] = backend
        if call is not whole:
            lse = lse.unflatten(1, whole.query.shape[:2]).transpose(0, 1)
    return (
        _plain(out, out_like).view(out_like.shape),
        _plain(lse, lse_like),
        torch.tensor(number, device="cpu"),
    )


def _scheduled_gradients(
    backend: AttentionBackend,
    schedule: Schedule,
    whole: AttentionCall,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
) -> list[Tensor]:
    if (call := runner.for_schedule(whole, schedule)) is not whole:
        out, lse, grad_out = out.flatten(0, 1), lse.transpose(0, 1).flatten(1), grad_out.flatten(0, 1)
    gradients = lse_only.backward(backend, schedule, call, sinks, out, lse, grad_out)
    return [gradient for gradient in gradients if gradient is not None]


def _fallback_gradients(
    fallback: Fallback, whole: AttentionCall, sinks: Tensor | None, grad_out: Tensor
) -> list[Tensor]:
    # Inside an op, autograd is switched off at the dispatcher.
    keys = torch_internals.DispatchKey.AutogradFunctionality, torch_internals.DispatchKey.ADInplaceOrView
    with contextlib.ExitStack() as stack, torch.no_grad():
        for dispatch_key in keys:
            stack.enter_context(torch_internals.ExcludeDispatchKeyGuard(dispatch_key, False))
        tensors = [x if x is None else x.detach() for x in (*whole[:3], whole.bias, sinks)]
        return _gradients(fallback, tensors, whole.scale, grad_out)


def _gradients(fallback: Fallback, tensors: Sequence[Any], scale: float, grad_out: Tensor) -> list[Tensor]:
    def formula(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, sinks: Tensor) -> Tensor:
        return fallback(AttentionCall(query, key, value, scale, bias=bias), sinks)

    return [gradient for gradient in plain_gradients(formula, tensors, grad_out) if gradient is not None]


def _plain(tensor: Tensor, like: Tensor) -> Tensor:
    """Laid out as the compiler has been told: contiguous, and at the start of its memory."""
    tensor = tensor.to(like.dtype).contiguous()
    return tensor.clone() if tensor.storage_offset() else tensor


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *_: object, device: str | None = None) -> Any:
    *batch, queries, heads, _channels = query.shape
    return (
        query.new_empty((*batch, queries, heads, value.shape[-1]), device=device),
        query.new_empty((*batch, heads, queries), dtype=working_dtype(query.dtype), device=device),
        query.new_empty((), dtype=torch.int64, device="cpu"),
    )


def _fake_backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, route: Tensor, *arguments: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:5] if x is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.others = {number: x for number, x in enumerate(inputs) if not isinstance(x, Tensor)}
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.mark_non_differentiable(*output[1:])


def _autograd_of(backward_op: Callable[..., list[Tensor]], scheduler: Scheduler) -> Callable[..., Any]:
    def differentiate(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, route, *tensors = ctx.saved_tensors
        inputs = [ctx.others.get(number, x) for number, x in enumerate(tensors)]
        if torch.is_grad_enabled():
            whole = AttentionCall(inputs[0], inputs[1], inputs[2], inputs[5], bias=inputs[3])
            fallback = scheduler(whole, *inputs[6:])[3]
            gradients = iter(_gradients(fallback, inputs[:5], whole.scale, grad_out))
        else:
            gradients = iter(backward_op(grad_out, out, lse, route, *inputs))
        return *(None if x is None else next(gradients) for x in inputs[:5]), *(None for _ in inputs[5:])

    return differentiate

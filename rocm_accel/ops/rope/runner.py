"""Running a RoPE call on a back end, with gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.interception import is_batched
from rocm_accel.ops.precision import working_dtype
from rocm_accel.ops.rope.backends.base import RopeBackend
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.ops.rope.reference import reference_rope
from rocm_accel.routing import router
from rocm_accel.routing.router import Route


def run(host: str, call: RopeCall) -> tuple[Tensor, ...] | Route:
    """The rotated tensors, or the route to the host's own code."""
    route = router.choose(host, "rope", (call,))
    return route if route.backend is None else rotate_on(route.backend, call)


def rotate_on(
    backend: RopeBackend, call: RopeCall, grad_order: tuple[int, ...] | None = None
) -> tuple[Tensor, ...]:
    if needs_gradients((*call.tensors, call.cos, call.sin)):
        return _Rope.apply(backend, (call, grad_order), call.cos, call.sin, *call.tensors)
    return backend.forward(call)


def gradients_on(backend: RopeBackend, call: RopeCall) -> tuple[Tensor, ...]:
    """For a call that holds the outputs' gradients and the transposed form."""
    if any(map(is_batched, call.tensors)):
        return reference_rope(call, working_dtype(call.out_dtype))
    return rotate_on(backend, call)


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """A gradient laid out like its input passes through the views before it without a copy."""
    strides = tensor.stride()
    return (*sorted(range(len(strides) - 1), key=lambda axis: -strides[axis]), len(strides) - 1)


def needs_gradients(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: RopeBackend,
        request: tuple[RopeCall, tuple[int, ...] | None],
        cos: Tensor,
        sin: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        call, ctx.order = request
        tables_learn = any(ctx.needs_input_grad[2:4])
        ctx.save_for_backward(cos, sin, call.cu_seqlens, call.offsets, *(tensors if tables_learn else ()))
        ctx.backend, ctx.form, ctx.dtype = backend, call.form, tensors[0].dtype
        ctx.order = ctx.order or order_of(tensors[0])
        results = backend.forward(call)
        if not tables_learn:
            needs = ctx.needs_input_grad[4:]
            ctx.mark_non_differentiable(*(y for y, needed in zip(results, needs, strict=True) if not needed))
        return results

    @staticmethod
    def backward(ctx: Any, *grad_outs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, cu_seqlens, offsets, *inputs = ctx.saved_tensors
        call = RopeCall(grad_outs, cos, sin, ctx.form.transpose(), ctx.dtype, ctx.order, cu_seqlens, offsets)
        grad_cos = grad_sin = None
        if inputs:
            forward = call._replace(tensors=tuple(inputs), form=ctx.form)
            grad_cos, grad_sin = _table_gradients(forward, grad_outs, *ctx.needs_input_grad[2:4])
        return None, None, grad_cos, grad_sin, *gradients_on(ctx.backend, call)


def _table_gradients(
    call: RopeCall, grad_outs: tuple[Tensor, ...], cos_learns: bool, sin_learns: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Learned tables are rare, so autograd over plain PyTorch serves them."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views, so that a table which also fed the inputs is not credited with that path twice.
        cos, sin = call.cos[...], None if call.sin is None else call.sin[...]
        dtype = working_dtype(call.out_dtype, cos.dtype)
        outs = reference_rope(call._replace(cos=cos, sin=sin), dtype)
        learning = [
            table for table, learns in ((cos, cos_learns), (sin, sin_learns)) if learns and table is not None
        ]
        grads = torch.autograd.grad(
            outs, learning, [g.to(dtype) for g in grad_outs], create_graph=create_graph
        )
    return grads[0] if cos_learns else None, grads[-1] if sin_learns else None

"""Running a RoPE call again with as little Python as possible, which is what small calls are bound by."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.interception import is_batched
from rocm_accel.ops.rope.backends.base import Repeat, RopeBackend
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.ops.rope.runner import gradients_on, order_of, rotate_on

#: cos, sin, cu_seqlens and offsets. Each may be any tensor that starts at the same address as the real one.
Tables = Sequence[Tensor | None]


class RepeatedRope:
    """Both passes of one call, for later tensors of the same shapes, strides, dtypes and device."""

    def __init__(
        self, backend: RopeBackend, call: RopeCall, grad_order: tuple[int, ...] | None = None
    ) -> None:
        self._backend, self._grad_order = backend, grad_order or order_of(call.tensors[0])
        self._form, self._out_dtype, self._out_order = call.form, call.out_dtype, call.out_order
        self._dtype = call.tensors[0].dtype
        self._views = [None if x is None else (x.shape, x.stride()) for x in tables_of(call)]
        self._forward = backend.repeater(call)
        #: By the strides of the incoming gradients.
        self._backwards: dict[Hashable, Repeat | None] = {}

    def __call__(self, tensors: tuple[Tensor, ...], tables: Tables) -> tuple[Tensor, ...]:
        if self._forward is not None:
            if not torch.is_grad_enabled():
                return self._forward(tensors, *tables)
            cos, sin = tables[0], tables[1]
            learning = tensors[0].requires_grad, tensors[-1].requires_grad
            if not ((cos is not None and cos.requires_grad) or (sin is not None and sin.requires_grad)):
                if all(learning):
                    return _apply(self, tables, *tensors)
                if not any(learning):
                    return self._forward(tensors, *tables)
        return rotate_on(self._backend, self._call(tensors, tables), self._grad_order)

    def _call(self, tensors: tuple[Tensor, ...], tables: Tables) -> RopeCall:
        views: list[Any] = [
            x if x is None or view is None or view == (x.shape, x.stride()) else x.as_strided(*view)
            for x, view in zip(tables, self._views, strict=True)
        ]
        cos, sin, cu_seqlens, offsets = views
        return RopeCall(tensors, cos, sin, self._form, self._out_dtype, self._out_order, cu_seqlens, offsets)

    def _backward(self, grads: tuple[Tensor, ...], tables: Tables) -> tuple[Tensor, ...]:
        is_plain = not (torch.is_grad_enabled() or any(map(is_batched, grads)))
        strides = (grads[0].stride(), grads[-1].stride()) if is_plain else None
        if repeat := self._backwards.get(strides):
            return repeat(grads, *tables)
        call = self._call(grads, tables)._replace(
            form=self._form.transpose(), out_dtype=self._dtype, out_order=self._grad_order
        )
        if is_plain:
            self._backwards[strides] = self._backend.repeater(call)
        return gradients_on(self._backend, call)


def tables_of(call: RopeCall) -> Tables:
    return call.cos, call.sin, call.cu_seqlens, call.offsets


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, repeated: Any, tables: Tables, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.repeated = repeated
        ctx.save_for_backward(*tables)
        return repeated._forward(tensors, *tables)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.repeated._backward(grads, ctx.saved_tensors)


# Function.apply spends microseconds on torch.func's transforms, which callers have already ruled out.
_apply: Any = super(torch.autograd.Function, _Repeated).apply

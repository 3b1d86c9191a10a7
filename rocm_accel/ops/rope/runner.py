"""Running a RoPE call on a back end, with gradients."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.rope.backends.base import Repeat, RopeBackend
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.ops.rope.reference import reference_rope
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.running.interception import foreign_mode, is_batched
from rocm_accel.running.plain_gradients import plain_gradients

#: cos, sin, cu_seqlens and offsets. Each may have further axes of length one.
Tables = Sequence[Any]


def rotate_on(
    backend: RopeBackend, call: RopeCall, grad_order: tuple[int, ...] | None = None
) -> tuple[Tensor, ...]:
    return Rotation(backend, call, grad_order, repeats=False)(call.tensors, tables_of(call))


def tables_of(call: RopeCall) -> Tables:
    return call.cos, call.sin, call.cu_seqlens, call.offsets


class Rotation:
    """Both passes of one call, and of later ones with the same shapes, strides, dtypes and device.

    Small calls are bound by Python, so one that ``repeats`` keeps the back end's quicker functions.
    """

    def __init__(
        self,
        backend: RopeBackend,
        call: RopeCall,
        grad_order: tuple[int, ...] | None = None,
        repeats: bool = True,
    ) -> None:
        self._backend, self._grad_order = backend, grad_order or _order_of(call.tensors[0])
        self._form, self._out_dtype, self._out_order = call.form, call.out_dtype, call.out_order
        self._dtype = call.tensors[0].dtype
        self._shapes = [None if x is None else x.shape for x in tables_of(call)]
        self._repeat = backend.repeater(call) if repeats else None
        #: By the strides of the incoming gradients, and of the tables, which saved-tensor hooks may change.
        self._backwards: dict[Hashable, Repeat | None] = {}

    def __call__(self, tensors: tuple[Tensor, ...], tables: Tables) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            for x in (*tensors, *tables):
                if x is not None and x.requires_grad:
                    return _apply(self, tables, tables[0], tables[1], *tensors)
        return self.forward(tensors, tables)

    def forward(self, tensors: tuple[Tensor, ...], tables: Tables) -> tuple[Tensor, ...]:
        if self._repeat is not None:
            return self._repeat(tensors, *tables)
        return self._backend.forward(self._call(tensors, tables))

    def backward(self, grads: tuple[Tensor, ...], tables: Tables) -> tuple[Tensor, ...]:
        cos, sin = tables[0], tables[1]
        is_intercepted = any(map(is_batched, grads)) or foreign_mode()
        may_repeat = self._repeat is not None and not (is_intercepted or torch.is_grad_enabled())
        strides = grads[0].stride(), grads[-1].stride(), cos.stride(), sin is None or sin.stride()
        if may_repeat and (repeat := self._backwards.get(strides)):
            return repeat(grads, *tables)
        call = self._call(grads, tables)._replace(
            form=self._form.transpose(), out_dtype=self._dtype, out_order=self._grad_order
        )
        if is_intercepted:
            return reference_rope(call, working_dtype(call.out_dtype))
        if may_repeat:
            self._backwards[strides] = self._backend.repeater(call)
        return rotate_on(self._backend, call)

    def table_gradients(
        self, tensors: tuple[Tensor, ...], grads: tuple[Tensor, ...], tables: Tables
    ) -> list[Tensor | None]:
        """Learned tables are rare, so autograd over plain PyTorch serves them."""
        call = self._call(tensors, tables)
        dtype = working_dtype(call.out_dtype, call.cos.dtype)
        return plain_gradients(
            lambda cos, sin: reference_rope(call._replace(cos=cos, sin=sin), dtype),
            (call.cos, call.sin),
            [grad.to(dtype) for grad in grads],
        )

    def _call(self, tensors: tuple[Tensor, ...], tables: Tables) -> RopeCall:
        cos, sin, cu_seqlens, offsets = (
            x if x is None or x.shape == shape else x.view(shape)
            for x, shape in zip(tables, self._shapes, strict=True)
        )
        return RopeCall(tensors, cos, sin, self._form, self._out_dtype, self._out_order, cu_seqlens, offsets)


def _order_of(tensor: Tensor) -> tuple[int, ...]:
    """A gradient laid out like its input passes through the views before it without a copy."""
    strides = tensor.stride()
    return (*sorted(range(len(strides) - 1), key=lambda axis: -strides[axis]), len(strides) - 1)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rotation: Rotation, tables: Tables, cos: Tensor, sin: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rotation, (_, _, cos_learns, sin_learns, *learn) = rotation, ctx.needs_input_grad
        ctx.save_for_backward(*tables, *(tensors if cos_learns or sin_learns else ()))
        results = rotation.forward(tensors, tables)
        ctx.set_materialize_grads(False)
        ctx.shapes = [y.shape for y in results]
        if not (all(learn) or cos_learns or sin_learns):
            ctx.mark_non_differentiable(*(y for y, learns in zip(results, learn, strict=True) if not learns))
        return results

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        if (some := next((x for x in given if x is not None), None)) is None:
            return (None,) * (4 + len(given))
        saved = ctx.saved_tensors
        tables, inputs = saved[:4], saved[4:]
        grads = tuple(
            [some.new_zeros(shape) if x is None else x for x, shape in zip(given, ctx.shapes, strict=True)]
        )
        of_tables = ctx.rotation.table_gradients(inputs, grads, tables) if inputs else (None, None)
        rotated = zip(given, ctx.rotation.backward(grads, tables), strict=True)
        # An optimiser skips a weight that has no gradient, but decays one whose gradient is zero.
        return None, None, *of_tables, *[None if x is None else grad for x, grad in rotated]


# Function.apply spends microseconds on torch.func's transforms, which callers have already ruled out.
_apply: Any = super(torch.autograd.Function, _Rope).apply

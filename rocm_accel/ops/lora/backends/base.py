"""What the back ends of ``lora`` share. Both passes are made of two products with one narrow side."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.lora.call import LoraCall, LoraKind
from rocm_accel.ops.lora.reference import reference_update
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.backend import Backend, Backward, Forward, Recording, Wanted


class LoraBackend(Backend[LoraKind, LoraCall]):
    """Its forward pass gives the input, an update without values, and the input's product with ``a``."""

    @staticmethod
    def reference(call: LoraCall) -> tuple[Tensor, Tensor]:
        return call.x, reference_update(call).to(call.form.result)

    @abstractmethod
    def narrow(
        self,
        wide: Tensor,
        keep: Tensor | None,
        thin: Tensor,
        factor: float,
        precision: torch.dtype,
        by_column: bool = False,
    ) -> Tensor:
        """Gives ``factor * (wide * keep) @ thin``, in ``precision`` or better. All are matrices.

        With ``by_column``, the result's columns lie contiguously in memory, and not its rows.
        """

    @abstractmethod
    def widen(
        self,
        base: Tensor,
        low: Tensor,
        thin: Tensor,
        bias: Tensor | None,
        keep: Tensor | None,
        factor: float,
        precision: torch.dtype,
    ) -> Tensor:
        """Gives ``base + factor * (low @ thin + bias) * keep`` as a new tensor like ``base``, and no view.

        ``base`` may have more than two axes.
        """

    def recording(self, call: LoraCall, wanted: Wanted) -> Recording:
        # A second derivative of B's gradient reads the input too.
        unread = () if wanted[1] or wanted[2] else (0,)
        constant = (2,) if wanted[0] else (0, 2)
        return Recording(unread, constant, "" if unread else "lora")

    def bind_forward(self, call: LoraCall, wanted: Wanted) -> Forward:
        factor, (precision, result, _) = 1 / (1 - call.dropout), call.form

        def forward(x: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, keep: Tensor | None) -> Any:
            low = self.narrow(_rows(x), _rows(keep), a.T, factor, precision)
            update = x.new_empty_strided((*x.shape[:-1], len(b)), (0,) * x.ndim, dtype=result)
            return (x, update, low), low

        return forward

    def add_update(self, call: LoraCall, low: Tensor, base: Tensor) -> Tensor:
        return self.widen(base, low, call.b.T, call.bias, None, call.scale, call.form.precision)

    def bind_backward(self, call: LoraCall, grads: Sequence[Any], wanted: Wanted) -> Backward:
        scale, factor, precision = call.scale, call.scale / (1 - call.dropout), call.form.precision
        shape, dtype = call.x.shape, call.x.dtype

        def backward(grad_x: Any, grad: Tensor | None, _: None, *saved: Any) -> tuple[Tensor | None, ...]:
            x, a, b, _, keep, low = saved
            grad_a = grad_b = grad_bias = None
            if grad is None:
                return grad_x, None, None, None, None
            grad, keep = _rows(grad), _rows(keep)
            if wanted[0] or wanted[1]:
                grad_low = self.narrow(grad, None, b, factor, precision)
            if wanted[0]:
                # A base layer may pass no gradient back.
                grad_x = grad.new_zeros(shape, dtype=dtype) if grad_x is None else grad_x
                grad_x = self.widen(grad_x, grad_low, a, None, keep, 1.0, precision)
            # A gradient that is laid out as its weight is taken over without a copy.
            if wanted[1]:
                mask = None if keep is None else keep.T
                grad_a = self.narrow(_rows(x).T, mask, grad_low, 1.0, precision, a.is_contiguous()).T.to(
                    a.dtype
                )
            if wanted[2]:
                grad_b = self.narrow(grad.T, None, low, scale, precision, not b.is_contiguous()).to(b.dtype)
            if wanted[3]:
                grad_bias = (scale * grad.sum(0, dtype=working_dtype(b.dtype))).to(b.dtype)
            return grad_x, grad_a, grad_b, grad_bias, None

        return backward


def _rows(tensor: Any) -> Any:
    return None if tensor is None else tensor.reshape(-1, tensor.shape[-1])

"""What the RoPE back ends share: the gradient of a rotation is a rotation with the transposed form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rocm_accel.ops.rope.call import RopeCall, RopeKind
from rocm_accel.ops.rope.reference import rotated
from rocm_accel.routing.backend import Backend, Backward, Recording, Wanted
from rocm_accel.running.plain_gradients import bind_plain_backward

_NO_GRADIENTS = (None,) * 4


class RopeBackend(Backend[RopeKind, RopeCall]):
    """A subclass binds only the forward pass. Its results are new tensors from the call's ``allocator``."""

    reference = staticmethod(rotated)

    def larger_trials(self, kind: RopeKind) -> list[tuple[int, tuple[int, ...]]]:
        """Gives the tokens in all, and the heads, of calls that reach kernels which a short one does not."""
        return []

    def recording(self, call: RopeCall, wanted: Wanted) -> Recording:
        if any(wanted[2:]):
            return Recording()
        return Recording(
            unread=(0, 1), constant=tuple(n for n in range(len(call.tensors())) if not wanted[n])
        )

    def bind_backward(self, call: RopeCall, grads: Sequence[Any], wanted: Wanted) -> Backward:
        if any(wanted[2:]):
            # Learned tables are rare, so autograd over plain PyTorch serves them.
            return bind_plain_backward(self.reference, call, len(grads), wanted)
        shapes, order = [x.shape for x in call.tensors()], call.grad_order or _order_of(call.first)

        def filled(first: Any, second: Any) -> tuple[Tensor, Tensor]:
            """Only the kernel for two tensors has been vetted, so it runs even for one gradient."""
            return (
                (second.new_zeros(shapes[0]), second)
                if first is None
                else (first, first.new_zeros(shapes[1]))
            )

        is_partial = any(grad is None for grad in grads)
        transposed = call.rotating(*(filled(*grads) if is_partial else grads))._replace(
            form=call.form.transpose(), out_dtype=call.first.dtype, out_order=order
        )
        rotate = self.bind_forward(transposed, (False,) * len(wanted))

        def for_one(grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
            return rotate(grad, None, *saved[2:])[0][0], None, *_NO_GRADIENTS

        def for_two(first: Any, second: Any, *saved: Any) -> tuple[Tensor | None, ...]:
            results = rotate(*(filled(first, second) if is_partial else (first, second)), *saved[2:])[0]
            return (
                None if first is None else results[0],
                None if second is None else results[1],
                *_NO_GRADIENTS,
            )

        return for_one if len(grads) == 1 else for_two


def _order_of(tensor: Tensor) -> tuple[int, ...]:
    """A gradient laid out like its input passes through the views before it without a copy."""
    strides = tensor.stride()
    return (*sorted(range(len(strides) - 1), key=lambda axis: -strides[axis]), len(strides) - 1)

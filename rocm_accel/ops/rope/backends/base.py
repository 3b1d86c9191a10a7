"""What a RoPE back end implements."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor

from rocm_accel.ops.rope.call import RopeCall, RopeKind
from rocm_accel.routing.backend import Backend

#: From the tensors, cos and sin, the results; or None where ``forward`` has to run after all.
Repeat = Callable[[tuple[Tensor, ...], Tensor, Tensor], tuple[Tensor, ...] | None]


class RopeBackend(Backend[RopeKind, RopeCall]):
    """It needs no backward of its own: the gradient is ``forward`` with the transposed form."""

    @abstractmethod
    def forward(self, call: RopeCall) -> tuple[Tensor, ...]:
        """New tensors, laid out by ``call.new_result``."""

    def repeater(self, call: RopeCall) -> Repeat | None:
        """A quicker ``forward``, for arguments with this call's shapes, strides, dtypes and device."""
        return None

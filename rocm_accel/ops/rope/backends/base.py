"""What a RoPE back end implements."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor

from rocm_accel.ops.rope.call import RopeCall, RopeKind
from rocm_accel.routing.backend import Backend

#: Takes the tensors, cos and sin, and any cu_seqlens and offsets. Of the last four only addresses count.
Repeat = Callable[..., tuple[Tensor, ...]]


class RopeBackend(Backend[RopeKind, RopeCall]):
    """It needs no backward of its own: the gradient is ``forward`` with the transposed form."""

    @abstractmethod
    def forward(self, call: RopeCall) -> tuple[Tensor, ...]:
        """New tensors, laid out by ``call.new_result``."""

    def larger_trials(self, kind: RopeKind) -> list[tuple[int, tuple[int, ...]]]:
        """The tokens in all, and the heads, of calls that reach kernels which a short one does not."""
        return []

    def repeater(self, call: RopeCall) -> Repeat | None:
        """A quicker ``forward``, for arguments with this call's shapes, strides, dtypes and device."""
        return None

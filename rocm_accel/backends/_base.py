"""What routing asks of a back end."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from .._attention_call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
    from .._rope_call import RopeCall, RopeKind

Kind = TypeVar("Kind")
Call = TypeVar("Call")


class Rival(enum.IntEnum):
    """What runs a call if we do not."""

    UNFUSED = enum.auto()
    #: A fused kernel that reads a dense mask.
    MASKED = enum.auto()
    #: A fused kernel with nothing to slow it down.
    FUSED = enum.auto()


class Backend(ABC, Generic[Kind, Call]):
    """Reasons name the offending value, but never a length: the report keeps a row for each."""

    @abstractmethod
    def refusals(self, kind: Kind) -> list[str]:
        """Every reason why this kind of call could go wrong here, in either direction."""

    def no_gain(self, kind: Kind, rival: Rival) -> str | None:
        """Why a kind that would be right is not worth taking. Naming the back end overrides it."""
        return None

    def objection(self, call: Call) -> str | None:
        """A limit that the kind does not show. Asked on every call, so keep it cheap."""
        return None


class RopeBackend(Backend["RopeKind", "RopeCall"]):
    @abstractmethod
    def refusals(self, kind: RopeKind) -> list[str]: ...

    @abstractmethod
    def rotate(self, call: RopeCall) -> tuple[Tensor, ...]:
        """New tensors as ``call.new_result`` lays them out. The backward is a call with a transposed form."""


class AttentionBackend(Backend["AttentionKind", "AttentionCall"]):
    @abstractmethod
    def refusals(self, kind: AttentionKind) -> list[str]: ...

    @abstractmethod
    def forward(self, call: AttentionCall) -> AttentionResult: ...

    @abstractmethod
    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        """Gradients for any ``out`` and ``lse`` that agree with each other: sinks rescale both."""

"""What routing asks of a back end."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rocm_accel.ops.attention.call import (
        AttentionCall,
        AttentionGradients,
        AttentionKind,
        AttentionResult,
    )
    from rocm_accel.ops.rope.call import RopeCall, RopeKind
    from rocm_accel.routing.limits import AttentionLimits, RopeLimits

Kind = TypeVar("Kind")
Call = TypeVar("Call")
#: From the tensors, cos and sin, the results; or None where ``rotate`` has to run after all.
Repeat = Callable[[tuple["Tensor", ...], "Tensor", "Tensor"], "tuple[Tensor, ...] | None"]
TOO_SMALL = "the call is too small to gain from dropping its mask"


class Rival(enum.IntEnum):
    """What runs a call if we do not."""

    UNFUSED = enum.auto()
    #: A fused kernel that reads a dense mask.
    MASKED = enum.auto()
    #: The same, at a size where it is taken to be the faster one unless a tuned plan says otherwise.
    SMALL = enum.auto()
    #: A fused kernel with nothing to slow it down.
    FUSED = enum.auto()


class Unusable(Exception):
    """Loading a back end showed that it cannot serve. The message says why, and what to do."""


class Hazard(NamedTuple):
    """Code that can abort or hang, and is therefore first tried in a child process."""

    package: str
    #: All that the verdict depends on, apart from the GPU and torch.
    identity: tuple[str, ...]
    #: Whether its kernels are in doubt, or only its import.
    runs_kernels: bool
    #: For code that compiles itself: called in the child first, and told whether it may.
    guard: Callable[[bool], None] | None = None


class Backend(ABC, Generic[Kind, Call]):
    """Reasons name the offending value, but never a length: each distinct one is kept."""

    @abstractmethod
    def refusals(self, kind: Kind) -> list[str]:
        """Every reason why this kind of call could go wrong here, in either direction."""

    def needs_naming(self, kind: Kind) -> str | None:
        """Why the back end takes this kind only if the user names it: it would start a build, say."""
        return None

    def no_gain(self, kind: Kind, rival: Rival) -> str | None:
        """Why a kind that would be right is not worth taking. Naming the back end overrides it."""
        return None

    def objection(self, call: Call) -> str | None:
        """A limit that the kind does not show. Asked on every call, so keep it cheap."""
        return None

    def hazard(self, kind: Kind) -> Hazard | None:
        return None

    def prepare(self, kind: Kind) -> None:
        """Import and bind what this kind needs, or raise ``Unusable``."""


class RopeBackend(Backend["RopeKind", "RopeCall"]):
    limits: RopeLimits

    @abstractmethod
    def refusals(self, kind: RopeKind) -> list[str]: ...

    @abstractmethod
    def rotate(self, call: RopeCall) -> tuple[Tensor, ...]:
        """New tensors as ``call.new_result`` lays them out. The backward is a call with a transposed form."""

    def repeater(self, call: RopeCall) -> Repeat | None:
        """A quicker ``rotate``, for arguments with this call's shapes, strides, dtypes and device."""
        return None


class AttentionBackend(Backend["AttentionKind", "AttentionCall"]):
    limits: AttentionLimits
    #: Short and long calls run different kernels, which may have to be built separately.
    picks_kernels_by_length = False

    def limits_on(self, device: torch.device) -> AttentionLimits:
        return self.limits

    @abstractmethod
    def refusals(self, kind: AttentionKind) -> list[str]: ...

    @abstractmethod
    def forward(self, call: AttentionCall) -> AttentionResult: ...

    @abstractmethod
    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        """Gradients for any ``out`` and ``lse`` that agree with each other: sinks rescale both."""

"""RoPE in plain PyTorch."""

from __future__ import annotations

from torch import Tensor

from .. import _device, _reference
from .._rope_call import RopeCall, RopeKind
from ._base import RopeBackend
from ._limits import UP_TO_DOUBLE, RopeLimits


class TorchRope(RopeBackend):
    limits = RopeLimits(UP_TO_DOUBLE)

    def refusals(self, kind: RopeKind) -> list[str]:
        return self.limits.broken_by(kind)

    def needs_naming(self, kind: RopeKind) -> str | None:
        return None if _device.platform(kind.device) == "cpu" else "no faster than the host on a GPU"

    def rotate(self, call: RopeCall) -> tuple[Tensor, ...]:
        dtype = _reference.working_dtype(call.tensors[0].dtype, call.out_dtype)
        rotated = _reference.rope(call, dtype)
        return tuple(call.new_result(x).copy_(y) for x, y in zip(call.tensors, rotated, strict=True))

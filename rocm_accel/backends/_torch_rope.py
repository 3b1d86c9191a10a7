"""RoPE in plain PyTorch."""

from __future__ import annotations

from torch import Tensor

from .. import _device, _reference
from .._rope_call import RopeCall, RopeKind
from ._base import Rival, RopeBackend


class TorchRope(RopeBackend):
    def refusals(self, kind: RopeKind) -> list[str]:
        return []

    def no_gain(self, kind: RopeKind, rival: Rival) -> str | None:
        return None if _device.platform(kind.device) == "cpu" else "no faster than the host on a GPU"

    def rotate(self, call: RopeCall) -> tuple[Tensor, ...]:
        dtype = _reference.working_dtype(call.tensors[0].dtype, call.out_dtype)
        rotated = _reference.rope(call, dtype)
        return tuple(call.new_result(x).copy_(y) for x, y in zip(call.tensors, rotated, strict=True))

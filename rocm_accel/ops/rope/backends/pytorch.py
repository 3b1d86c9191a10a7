"""RoPE in plain PyTorch."""

from __future__ import annotations

from torch import Tensor

from rocm_accel import devices
from rocm_accel.ops.precision import working_dtype
from rocm_accel.ops.rope.call import RopeCall, RopeKind
from rocm_accel.ops.rope.reference import reference_rope
from rocm_accel.routing.backend import RopeBackend
from rocm_accel.routing.limits import UP_TO_DOUBLE, RopeLimits


class TorchRope(RopeBackend):
    limits = RopeLimits(UP_TO_DOUBLE)

    def refusals(self, kind: RopeKind) -> list[str]:
        return self.limits.broken_by(kind)

    def needs_naming(self, kind: RopeKind) -> str | None:
        return None if devices.platform(kind.device) == "cpu" else "no faster than the host on a GPU"

    def rotate(self, call: RopeCall) -> tuple[Tensor, ...]:
        dtype = working_dtype(call.tensors[0].dtype, call.out_dtype)
        rotated = reference_rope(call, dtype)
        return tuple(call.new_result(x).copy_(y) for x, y in zip(call.tensors, rotated, strict=True))

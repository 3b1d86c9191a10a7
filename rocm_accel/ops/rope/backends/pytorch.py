"""RoPE in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.rope.backends.base import RopeBackend
from rocm_accel.ops.rope.call import RopeCall, RopeKind
from rocm_accel.ops.rope.reference import reference_rope
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE, working_dtype
from rocm_accel.reporting.reasons import Reason, opt_in
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices


class TorchRope(RopeBackend):
    limits = Limits(UP_TO_DOUBLE)

    def refusals(self, kind: RopeKind, baseline: Baseline) -> list[Reason]:
        is_on_cpu = devices.platform(kind.device) == "cpu"
        return self.limits.broken_by(kind) or (
            [] if is_on_cpu else [opt_in("no faster than the host on a GPU")]
        )

    def forward(self, call: RopeCall) -> tuple[Tensor, ...]:
        dtype = working_dtype(call.tensors[0].dtype, call.out_dtype)
        rotated = reference_rope(call, dtype)
        # Not in place, since a selective checkpoint may have kept the empty tensor.
        return tuple(
            torch.ops.aten.copy(call.new_result(x), y) for x, y in zip(call.tensors, rotated, strict=True)
        )

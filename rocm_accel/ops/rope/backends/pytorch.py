"""RoPE in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.rope.backends.base import RopeBackend
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.routing.backend import Forward, Limits, Wanted
from rocm_accel.running.plain_gradients import PlainBackend, on_tensors


class TorchRope(RopeBackend, PlainBackend):
    limits = Limits(UP_TO_DOUBLE)

    def bind_forward(self, call: RopeCall, wanted: Wanted) -> Forward:
        new_result = call.allocator()

        def forward(call: RopeCall) -> tuple[tuple[Tensor, ...]]:
            # The copy is not in place, since a selective checkpoint may have kept the empty tensor.
            return (tuple(map(torch.ops.aten.copy, map(new_result, call.tensors()), self.reference(call))),)

        return on_tensors(forward, call, len(wanted))

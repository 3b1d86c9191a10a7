"""Our own gated activation kernels as a back end."""

from __future__ import annotations

from torch import Tensor

from rocm_accel.ops.glu.call import GluCall, GluKind
from rocm_accel.ops.glu.reference import reference_glu
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.ops.shared.rowwise import Backward, Forward, TritonBackend
from rocm_accel.routing.backend import Limits


class TritonGlu(TritonBackend[GluKind, GluCall]):
    limits = Limits(UP_TO_SINGLE)
    reference = staticmethod(reference_glu)

    def bind_forward(self, call: GluCall) -> Forward:
        from rocm_accel.ops.glu.backends import triton_launch

        return triton_launch.bind_forward(call)

    def bind_backward(self, call: GluCall, grad: Tensor, second_learns: bool) -> Backward:
        from rocm_accel.ops.glu.backends import triton_launch

        return triton_launch.bind_backward(call, grad)

"""Our own RMSNorm kernels as a back end."""

from __future__ import annotations

from torch import Tensor

from rocm_accel.ops.norm import OP
from rocm_accel.ops.norm.call import NormCall, NormKind
from rocm_accel.ops.norm.reference import reference_norm
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.ops.shared.rowwise import Backward, Forward, TritonBackend
from rocm_accel.routing.backend import Limits


class TritonNorm(TritonBackend[NormKind, NormCall]):
    limits = Limits(UP_TO_SINGLE, OP.select("too wide"))
    reference = staticmethod(reference_norm)

    def bind_forward(self, call: NormCall) -> Forward:
        from rocm_accel.ops.norm.backends import triton_launch

        return triton_launch.bind_forward(call)

    def bind_backward(self, call: NormCall, grad: Tensor, second_learns: bool) -> Backward:
        from rocm_accel.ops.norm.backends import triton_launch

        return triton_launch.bind_backward(call, grad, second_learns)

"""Our own kernels, and plain PyTorch, as back ends."""

from __future__ import annotations

from rocm_accel.ops.norm import OP
from rocm_accel.ops.norm.call import AnyNormCall
from rocm_accel.ops.norm.reference import reference_norm
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE, UP_TO_SINGLE
from rocm_accel.ops.shared.rowwise import RowwiseBackend, TritonBackend
from rocm_accel.routing.backend import Limits, Recording, Wanted
from rocm_accel.running.plain_gradients import PlainBackend


class NormBackend(RowwiseBackend):
    op = "norm"
    reference = staticmethod(reference_norm)

    def recording(self, call: AnyNormCall, wanted: Wanted) -> Recording:
        # The host keeps an fp32 copy of the gate, as it does of the input.
        return Recording(watched_op=self.op, watched=(0,) if call.gate is None else (0, 2))


class TritonNorm(NormBackend, TritonBackend):
    limits = Limits(UP_TO_SINGLE, OP.select("too wide"))


class TorchNorm(NormBackend, PlainBackend):
    limits = Limits(UP_TO_DOUBLE)

"""Our own kernels, and plain PyTorch, as back ends."""

from __future__ import annotations

from rocm_accel.ops.glu.reference import reference_glu
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE, UP_TO_SINGLE
from rocm_accel.ops.shared.rowwise import RowwiseBackend, TritonBackend
from rocm_accel.routing.backend import Limits
from rocm_accel.running.plain_gradients import PlainBackend


class GluBackend(RowwiseBackend):
    op = "glu"
    reference = staticmethod(reference_glu)


class TritonGlu(GluBackend, TritonBackend):
    limits = Limits(UP_TO_SINGLE)


class TorchGlu(GluBackend, PlainBackend):
    limits = Limits(UP_TO_DOUBLE)

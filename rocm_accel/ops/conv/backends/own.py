"""Our own kernels, and plain PyTorch, as back ends."""

from __future__ import annotations

from rocm_accel.ops.conv import OP
from rocm_accel.ops.conv.reference import reference_conv
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE, UP_TO_SINGLE
from rocm_accel.ops.shared.rowwise import RowwiseBackend, TritonBackend
from rocm_accel.routing.backend import Limits
from rocm_accel.running.plain_gradients import PlainBackend


class ConvBackend(RowwiseBackend):
    op = "conv"
    reference = staticmethod(reference_conv)


class TritonConv(ConvBackend, TritonBackend):
    limits = Limits(UP_TO_SINGLE, OP.select("many taps"))


class TorchConv(ConvBackend, PlainBackend):
    limits = Limits(UP_TO_DOUBLE)

"""RMSNorm in plain PyTorch."""

from __future__ import annotations

from rocm_accel.ops.norm.reference import reference_norm
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.ops.shared.rowwise import PlainBackend
from rocm_accel.routing.backend import Limits


class TorchNorm(PlainBackend):
    limits = Limits(UP_TO_DOUBLE)
    reference = staticmethod(reference_norm)

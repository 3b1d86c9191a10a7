"""Gated activations in plain PyTorch."""

from __future__ import annotations

from rocm_accel.ops.glu.reference import reference_glu
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.ops.shared.rowwise import PlainBackend
from rocm_accel.routing.backend import Limits


class TorchGlu(PlainBackend):
    limits = Limits(UP_TO_DOUBLE)
    reference = staticmethod(reference_glu)

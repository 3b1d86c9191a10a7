"""The ops that have a back end over AITER's compiled modules."""

from __future__ import annotations

from rocm_accel import registry
from rocm_accel.libraries.aiter.hip import HipKernels


def compiled_kernels() -> dict[str, HipKernels]:
    ops = (op for op in registry.OPS if "aiter" in registry.op(op).backends)
    return {op: registry.backend(op, "aiter").kernels for op in ops}

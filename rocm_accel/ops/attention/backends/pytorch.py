"""torch's fused attention ops on NVIDIA GPUs and on the CPU."""

from __future__ import annotations

import functools

import torch

from rocm_accel import devices
from rocm_accel.ops.attention.backends import aten_cpu, aten_efficient, aten_flash
from rocm_accel.ops.attention.backends.aten import AtenBackend, torch_accepts
from rocm_accel.ops.attention.backends.aten_tiles import TiledKernel
from rocm_accel.ops.attention.call import AttentionKind
from rocm_accel.routing.limits import HALVES, UP_TO_DOUBLE, UP_TO_SINGLE, AttentionLimits

_FLASH = aten_flash.FlashKernel()
_EFFICIENT = aten_efficient.EfficientKernel(lse_multiple=32)
_CPU = aten_cpu.CpuKernel()


class TorchAttention(AtenBackend):
    def limits_on(self, device: torch.device) -> AttentionLimits:
        on_cpu = device.type == "cpu"
        return AttentionLimits(UP_TO_DOUBLE, lacks=("dropout",)) if on_cpu else AttentionLimits(UP_TO_SINGLE)

    def refusals(self, kind: AttentionKind) -> list[str]:
        if devices.platform(kind.device) not in ("cpu", "cuda"):
            return ["runs on NVIDIA GPUs and the CPU only"]
        if reasons := self.limits_on(kind.device).broken_by(kind):
            return reasons
        if self.kernel(kind) is _EFFICIENT and not torch_accepts(kind, flash=False):
            return [f"torch has no fused kernel for {kind.dtype} and heads of {kind.head_dim} on this GPU"]
        return []

    def kernel(self, kind: AttentionKind) -> aten_flash.FlashKernel | TiledKernel:
        return _kernel(kind)


@functools.cache
def _kernel(kind: AttentionKind) -> aten_flash.FlashKernel | TiledKernel:
    if kind.device.type == "cpu":
        return _CPU
    fits_flash = kind.dtype in HALVES and not kind.bias and torch_accepts(kind, flash=True)
    return _FLASH if fits_flash else _EFFICIENT

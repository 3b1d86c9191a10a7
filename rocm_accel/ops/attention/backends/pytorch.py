"""torch's fused attention ops on NVIDIA GPUs and on the CPU."""

from __future__ import annotations

import functools

import torch

from rocm_accel.ops.attention import OP
from rocm_accel.ops.attention.backends import aten_cpu, aten_efficient, aten_flash
from rocm_accel.ops.attention.backends.aten import AtenBackend, torch_accepts
from rocm_accel.ops.attention.backends.aten_tiles import TiledKernel
from rocm_accel.ops.attention.call import AttentionKind
from rocm_accel.ops.shared.precision import HALVES, UP_TO_DOUBLE, UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason, unavailable, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

_FLASH = aten_flash.FlashKernel()
_EFFICIENT = aten_efficient.EfficientKernel(lse_multiple=32)
_CPU = aten_cpu.CpuKernel()


class TorchAttention(AtenBackend):
    def limits_on(self, device: torch.device) -> Limits:
        on_cpu = device.type == "cpu"
        return Limits(UP_TO_DOUBLE if on_cpu else UP_TO_SINGLE, OP.select("soft cap", *["dropout"] * on_cpu))

    def refusals(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        if devices.platform(kind.device) not in ("cpu", "cuda"):
            return [unavailable("runs on NVIDIA GPUs and the CPU only")]
        if reasons := self.limits_on(kind.device).broken_by(kind):
            return reasons
        if self.kernel(kind) is _EFFICIENT and not torch_accepts(kind, flash=False):
            return [
                unsupported(
                    f"torch has no fused kernel for {kind.dtype} and heads of {kind.head_dim} on this GPU"
                )
            ]
        return self.why_no_gain(kind, baseline)

    def kernel(self, kind: AttentionKind) -> aten_flash.FlashKernel | TiledKernel:
        return _kernel(kind)


@functools.cache
def _kernel(kind: AttentionKind) -> aten_flash.FlashKernel | TiledKernel:
    if kind.device.type == "cpu":
        return _CPU
    fits_flash = kind.dtype in HALVES and not kind.bias and torch_accepts(kind, flash=True)
    return _FLASH if fits_flash else _EFFICIENT

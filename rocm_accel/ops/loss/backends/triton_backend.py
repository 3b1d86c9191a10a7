"""Our own cross-entropy kernel, between the products of torch's BLAS, as a back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.triton_runtime import Launcher, Pointers
from rocm_accel.ops.loss.backends.base import LossBackend
from rocm_accel.ops.loss.call import LossCall, LossKind
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline

_MAX_LAUNCHERS = 512
#: One program then fills a compute unit, so few rows are open at once and their second reading finds them
#: in the cache. On an H100, half this size is 15% slower.
_BLOCK = 32768
_ELEMENTS_PER_THREAD = 32
_SCALE_BLOCK = 8192


class TritonLoss(LossBackend):
    limits = Limits(UP_TO_SINGLE)
    chunk_step = 256
    #: With fewer tokens, a chunk's time goes to launches and to rewriting the weight's gradient.
    shortest_chunk = 1024

    def __init__(self) -> None:
        self._launchers: dict[Hashable, Launcher] = {}

    def refusals(self, kind: LossKind, baseline: Baseline) -> list[Reason]:
        return triton_runtime.refusals(kind.device, (kind.dtype,)) or self.limits.broken_by(kind)

    def cross_entropy(self, call: LossCall, chunk: Tensor, losses: Tensor, factors: Tensor | None) -> None:
        pointers = chunk, call.labels.contiguous(), losses, factors
        options = call.ignore_index, call.scale, call.softcap, factors is None
        key = chunk.shape, chunk.dtype, chunk.device, *options
        self._launcher(key, lambda: _bind_cross_entropy(call, chunk, pointers))(pointers)

    def scale(self, gradient: Tensor, factor: Tensor) -> None:
        key = gradient.numel(), gradient.dtype, gradient.device
        self._launcher(key, lambda: _bind_scale(gradient, factor))((gradient, factor))

    def _launcher(self, key: Hashable, bind: Callable[[], Launcher]) -> Launcher:
        if (launcher := self._launchers.get(key)) is None:
            if len(self._launchers) >= _MAX_LAUNCHERS:
                self._launchers.clear()
            launcher = self._launchers[key] = bind()
        return launcher


def _bind_cross_entropy(call: LossCall, chunk: Tensor, pointers: Pointers) -> Launcher:
    from rocm_accel.ops.loss.backends.triton_kernel import cross_entropy_kernel

    (tokens, vocabulary), target = chunk.shape, triton_runtime.target(chunk.device)
    block = min(_BLOCK, 1 << (vocabulary - 1).bit_length())
    warps = min(max(block // (_ELEMENTS_PER_THREAD * target.wave_size), 1), target.max_warps)
    arguments = {
        "ignore_index": call.ignore_index,
        "scale": call.scale,
        "softcap": call.softcap or 1.0,
        "CAPPED": call.softcap is not None,
        "ROW_STRIDE": chunk.stride(0),
        "VOCABULARY": vocabulary,
        "BLOCK": block,
    }
    # A fused multiply-add would give a logit another last bit in each pass, which fp32 results would show.
    fuses = chunk.dtype != torch.float32
    return triton_runtime.bind(
        cross_entropy_kernel, tokens, warps, pointers, arguments, enable_fp_fusion=fuses
    )


def _bind_scale(gradient: Tensor, factor: Tensor) -> Launcher:
    from rocm_accel.ops.loss.backends.triton_kernel import scale_kernel

    size = gradient.numel()
    programs = -(-size // _SCALE_BLOCK)
    return triton_runtime.bind(scale_kernel, programs, 8, (gradient, factor), [size, _SCALE_BLOCK])

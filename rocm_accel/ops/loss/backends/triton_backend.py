"""Our own cross-entropy kernel, between the products of torch's BLAS, as a back end."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.row_layout import power_of_two
from rocm_accel.libraries.triton_runtime import Launch, Target
from rocm_accel.ops.loss.backends.base import LossBackend
from rocm_accel.ops.loss.call import LossCall, LossKind
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline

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

    def refusals(self, kind: LossKind, baseline: Baseline) -> list[Reason]:
        return triton_runtime.refusals(kind.device, (kind.dtype,)) or self.limits.broken_by(kind)

    def cross_entropy(self, call: LossCall, chunk: Tensor, losses: Tensor, factors: Tensor | None) -> None:
        pointers = chunk, call.labels.contiguous(), losses, factors
        triton_runtime.launch(
            _cross_entropy, pointers, chunk.stride(0), call.ignore_index, call.scale, call.softcap
        )

    def scale(self, gradient: Tensor, factor: Tensor) -> None:
        triton_runtime.launch(_scale, (gradient, factor))


def _cross_entropy(target: Target, chunk: Tensor, *others: Any) -> Launch:
    (tokens, vocabulary), (row_stride, ignore_index, scale, softcap) = chunk.shape, others[3:]
    block = min(_BLOCK, power_of_two(vocabulary))
    warps = min(max(block // (_ELEMENTS_PER_THREAD * target.wave_size), 1), target.max_warps)
    arguments = {
        "ignore_index": ignore_index,
        "scale": scale,
        "softcap": softcap or 1.0,
        "CAPPED": softcap is not None,
        "ROW_STRIDE": row_stride,
        "VOCABULARY": vocabulary,
        "BLOCK": block,
    }
    # A fused multiply-add would give a logit another last bit in each pass, which fp32 results would show.
    options = {"enable_fp_fusion": chunk.dtype != torch.float32}
    return Launch("triton_kernel:cross_entropy_kernel", tokens, warps, arguments, options)


def _scale(target: Target, gradient: Tensor, factor: Tensor) -> Launch:
    size = gradient.numel()
    return Launch(
        "triton_kernel:scale_kernel", -(-size // _SCALE_BLOCK), 8, {"size": size, "BLOCK": _SCALE_BLOCK}
    )

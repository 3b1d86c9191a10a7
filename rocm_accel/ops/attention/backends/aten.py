"""What the back ends over torch's own attention ops have in common."""

from __future__ import annotations

import threading
from abc import abstractmethod
from typing import final

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rocm_accel.ops.attention.backends.alignment import padded_head_dim
from rocm_accel.ops.attention.backends.aten_efficient import EfficientKernel
from rocm_accel.ops.attention.backends.aten_flash import FlashKernel
from rocm_accel.ops.attention.backends.aten_tiles import TiledKernel
from rocm_accel.ops.attention.backends.base import ALREADY_FUSED, AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.ops.attention.launches import Attend
from rocm_accel.reporting.reasons import Code, Reason, no_gain, unsupported
from rocm_accel.routing.op import Baseline
from rocm_accel.running import contexts
from rocm_accel.system import devices

#: Sequences lie along a grid axis of 16 bits.
_MAX_GPU_BATCH = 65535
_TILES = Reason(Code.CHOSEN, "it would take the call in tiles")
#: ``sdpa_kernel`` turns switches of the whole process, and two at once would restore each other's.
_switches_lock = threading.Lock()


class AtenBackend(AttentionBackend):
    is_aten = True

    @abstractmethod
    def kernel(self, kind: AttentionKind) -> FlashKernel | TiledKernel:
        """Gives the op that serves a kind of call."""

    def why_no_gain(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        if baseline is Baseline.UNFUSED or devices.platform(kind.device) == "cpu":
            return []
        if baseline is Baseline.FUSED:
            return [ALREADY_FUSED]
        if isinstance(self.kernel(kind), TiledKernel):
            text = f"the flash kernel cannot take this {kind.dtype} call, and the host already uses the other"
            return [no_gain(text)]
        return []

    def why_last(self, kind: AttentionKind) -> Reason | None:
        packed, mask, lengths = kind.pattern
        is_plain = (
            not packed and not kind.grouped and (mask == "full" or (mask, lengths) == ("causal", "square"))
        )
        is_tiled = isinstance(self.kernel(kind), EfficientKernel) and not is_plain
        return super().why_last(kind) or (_TILES if is_tiled else None)

    def check_call(self, call: AttentionCall) -> Reason | None:
        is_flash_on, is_efficient_on = contexts.current.sdpa_switches()
        if not (is_flash_on and is_efficient_on):
            is_efficient = isinstance(self.kernel(call.kind()), EfficientKernel)
            if not (is_efficient_on if is_efficient else is_flash_on):
                return unsupported(
                    f"torch's {'efficient' if is_efficient else 'flash'} kernel is switched off"
                )
        sequences = call.query.shape[0] if call.segments is None else len(call.segments.query_lengths)
        return (
            unsupported(f"more than {_MAX_GPU_BATCH} sequences")
            if sequences > _MAX_GPU_BATCH and call.query.is_cuda
            else None
        )

    def launcher(self, call: AttentionCall) -> Attend:
        return self.kernel(call.kind()).launcher(call)

    @final
    def forward(self, call: AttentionCall) -> AttentionResult:
        return self.launcher(call)(call)

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        return self.kernel(call.kind()).backward(call, result, grad_out, bias_grad)


def torch_accepts(kind: AttentionKind, flash: bool) -> bool:
    """Ask SDPA's own selector. The ops themselves skip its checks of GPU and head size."""
    shape = (1, 1, 8, padded_head_dim(kind.head_dim, kind.value_dim))
    accepts = (
        torch.backends.cuda.can_use_flash_attention
        if flash
        else torch.backends.cuda.can_use_efficient_attention
    )
    # The answer is kept, so it must not depend on the modes that the first call happens to run in.
    with (
        _switches_lock,
        # The selector looks at the current GPU, not at the tensor's.
        torch.cuda.device(kind.device if kind.device.type == "cuda" else -1),
        torch.inference_mode(False),
        torch.enable_grad(),
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ):
        x = torch.empty(shape, dtype=kind.dtype, device=kind.device, requires_grad=True)
        return accepts(torch.backends.cuda.SDPAParams(x, x, x, None, 0.1 * kind.dropout, False, False))

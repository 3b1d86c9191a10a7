"""What an attention back end implements."""

from __future__ import annotations

from abc import abstractmethod

from torch import Tensor

from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.reporting.reasons import no_gain
from rocm_accel.routing.backend import Backend

ALREADY_FUSED = no_gain("the host already runs this call on a fused kernel")


class AttentionBackend(Backend[AttentionKind, AttentionCall]):
    #: Its kernels are torch's ops, which a dispatch mode sees.
    is_aten = False
    #: Short and long calls run different kernels, which may have to be built separately.
    picks_kernels_by_length = False
    #: Numbers of keys for further trials, where the kernels of training are picked only for long calls.
    long_trial_lengths: tuple[int, ...] = ()

    @abstractmethod
    def forward(self, call: AttentionCall) -> AttentionResult: ...

    @abstractmethod
    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        """Gradients for any ``out`` and ``lse`` that agree with each other: sinks rescale both."""

"""The loss in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.loss.backends.base import LossBackend
from rocm_accel.ops.loss.call import LossCall, LossKind
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.reporting.reasons import Reason, opt_in
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices


class TorchLoss(LossBackend):
    limits = Limits(UP_TO_DOUBLE)
    chunk_step = 32
    #: It holds several fp32 copies of a chunk.
    longest_chunk = 512

    def refusals(self, kind: LossKind, baseline: Baseline) -> list[Reason]:
        reasons = self.limits.broken_by(kind)
        if devices.platform(kind.device) != "cpu":
            reasons.append(opt_in("saves memory on a GPU, but is slower than the host"))
        return reasons

    def cross_entropy(self, call: LossCall, chunk: Tensor, losses: Tensor, factors: Tensor | None) -> None:
        logits = chunk.to(losses.dtype) * call.scale
        if call.softcap is not None:
            squashed = logits.div_(call.softcap).tanh_()
            logits = squashed * call.softcap
        is_ignored = call.labels == call.ignore_index
        labels = call.labels.masked_fill(is_ignored, 0)[:, None]
        log_probabilities = logits.log_softmax(1)
        losses.copy_(log_probabilities.gather(1, labels)[:, 0].neg().masked_fill(is_ignored, 0))
        if factors is not None:
            gradient = log_probabilities.exp_()
            gradient.scatter_(1, labels, gradient.gather(1, labels) - 1)
            if call.softcap is not None:
                gradient *= 1 - squashed.square_()
            torch.mul(gradient, (factors * call.scale).masked_fill(is_ignored, 0)[:, None], out=chunk)

    def scale(self, gradient: Tensor, factor: Tensor) -> None:
        # With an axis, the factor's dtype decides the precision of the product.
        gradient.mul_(factor[None])

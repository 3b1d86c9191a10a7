"""Sample calls of the loss."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from rocm_accel.ops.loss import runner
from rocm_accel.ops.loss.backends.base import LossBackend
from rocm_accel.ops.loss.call import LossCall, LossKind
from rocm_accel.ops.loss.reference import reference_loss
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.samples import SAMPLE_BATCH, Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import epsilon

_TRIAL_TOKENS, _TRIAL_WIDTH = 6, 8
#: This is small enough to bend logits of about 1.
_SOFTCAP = 2.0


@dataclass(frozen=True)
class LossCase(Case):
    vocabulary: int = 4096
    width: int = 64
    has_bias: bool = False
    reduction: str = "mean"
    scale: float = 1.0
    softcap: float | None = None
    #: The share of each sequence that is a prompt, which has no labels.
    prompt: float = 0.0
    #: The rank of an adapter on the head.
    rank: int = 0

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        hidden = inputs.random(SAMPLE_BATCH * tokens, self.width + self.rank)
        # Dividing by a power of two gives wider inputs the same values. It makes logits of about 1.
        weight = inputs.random(self.vocabulary, self.width) / 2 ** (self.width.bit_length() // 2)
        bias = inputs.random(self.vocabulary) if self.has_bias else None
        adapter = inputs.random(self.vocabulary, self.rank) / 8 if self.rank else None
        labels = torch.randint(
            self.vocabulary, (SAMPLE_BATCH, tokens), generator=inputs.generator, device=inputs.device
        )
        labels[:, : int(self.prompt * tokens)] = -100
        labels[0, -1], labels[1, -1] = self.vocabulary - 1, -100
        call = LossCall(
            hidden, weight, bias, adapter, labels.flatten(), -100, self.reduction, self.scale, self.softcap
        )
        # Training with fp16 scales the loss too, lest the gradients of unlikely words underflow.
        loss_scale = 256 * (tokens if self.reduction == "mean" else 1)
        return Sample.of(
            call,
            ["input", "weight", "bias", "adapter"],
            lambda backend, call: loss_scale * runner.run(backend, call),
            lambda call: loss_scale * reference_loss(call),
            # The input's gradient is a sum over the vocabulary.
            4 * epsilon(inputs.dtype) + (16 + self.vocabulary**0.5) * epsilon(working_dtype(inputs.dtype)),
            # Every label's logit has nearly the same gradient, -1 / tokens. The host rounds it too.
        )._replace(shares_rounding=True)

    def shrunk(self) -> LossCase:
        return replace(self, vocabulary=self.vocabulary // 32 | self.vocabulary % 2, width=16)


CASES = {
    "transformers": LossCase(),
    "transformers, a sum": LossCase(reduction="sum"),
    "transformers, half without labels": LossCase(prompt=0.5),
    "an odd vocabulary, and a bias": LossCase(vocabulary=1031, has_bias=True),
    "a scale": LossCase(scale=0.0625),
    "a soft cap": LossCase(softcap=_SOFTCAP),
    "an adapter on the head": LossCase(rank=8),
    "a loss for each token": LossCase(reduction="none", has_bias=True, softcap=_SOFTCAP, prompt=0.25),
}
#: scripts/cross_compile.py compiles these. A loss for each token takes both variants of the kernel.
COMPILED = {
    "Llama 3": LossCase(128256),
    "Gemma 2, for each token": LossCase(262144, reduction="none", softcap=30.0),
    "GPT-2": LossCase(50257),
}
#: These lines move a scalar or a row's last block.
SMALL_TRAFFIC = r"token|row \+ label|in_last|load\(factor\)"


def timed(model: ModelShape) -> dict[str, LossCase]:
    return {"dense": LossCase(model.vocabulary, model.hidden)}


def trial(backend: LossBackend, kind: LossKind, inputs: Inputs) -> Iterator[Sample]:
    """The vocabulary decides the kernel's tiles, and the width only the products of torch's BLAS."""
    softcap = _SOFTCAP if kind.has_softcap else None
    # A loss for each token takes both variants of the kernel, and a sum has its gradients scaled.
    for reduction in ("none", "sum"):
        case = LossCase(kind.vocabulary, _TRIAL_WIDTH, kind.has_bias, reduction, 0.75, softcap)
        sample = case.sample(inputs, _TRIAL_TOKENS)
        # A program may have let BLAS take fp32 products in TF32 or bf16.
        yield (
            sample._replace(tolerance=4 * epsilon(torch.bfloat16)) if kind.dtype == torch.float32 else sample
        )

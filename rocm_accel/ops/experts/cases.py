"""Sample calls of the experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.backends.triton_tiles import HEIGHTS
from rocm_accel.ops.experts.call import ExpertsCall, ExpertsKind
from rocm_accel.ops.experts.reference import reference_experts
from rocm_accel.ops.experts.runner import bind
from rocm_accel.routing.samples import Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import epsilon

GPT_OSS = Activation("silu", interleaved=True, limit=7.0, alpha=1.702, up_offset=1.0)
#: Widths that differ by a multiple of this get the same compiled kernels, and the same partial tiles.
_WIDTH_PERIOD = 256
#: This is wide enough for a clamp at 7 to matter.
_PROJECTED_DEVIATION = 4


@dataclass(frozen=True)
class ExpertsCase(Case):
    experts: int = 8
    top_k: int = 2
    width: int = 128
    intermediate: int = 64
    activation: Activation = Activation("silu")  # noqa: RUF009
    up_bias: bool = False
    down_bias: bool = False
    transposed: bool = False
    #: The activation is passed as a caller's own function.
    own_activation: bool = False
    #: Slots that would go to the second expert are skipped, which also leaves it without tokens.
    skips: bool = False

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        return Sample.of(
            self.call(inputs, tokens),
            [field.replace("_", " ") for field in ExpertsCall._fields[:-1]],
            lambda backend, call: bind(backend, call)(*call),
            reference_experts,
            # In 16 bits the error comes from a few roundings, and otherwise from long sums.
            epsilon(inputs.dtype) * (4 if inputs.dtype.itemsize == 2 else 128),
        )

    def shrunk(self) -> ExpertsCase:
        return replace(
            self, experts=min(self.experts, 3), top_k=min(self.top_k, 2), width=min(self.width, 48)
        )

    def call(self, inputs: Inputs, tokens: int) -> ExpertsCall:
        """The up projection comes out in eighths, which are exact in every dtype. Otherwise rounding would
        carry some elements across a clamp's edge, where the gradient jumps."""
        projected = self.intermediate * (2 if self.activation.gated else 1)
        index = torch.randint(
            self.experts, (tokens, self.top_k), generator=inputs.generator, device=inputs.device
        )
        return ExpertsCall(
            inputs.random(tokens, self.width).round_(),
            index.masked_fill(index == 1, self.experts) if self.skips else index,
            inputs.random(tokens, self.top_k).sigmoid_(),
            _in_eighths(self._weight(inputs, projected, self.width).mul_(_PROJECTED_DEVIATION)),
            self._weight(inputs, self.width, self.intermediate).div_(_PROJECTED_DEVIATION**2),
            _in_eighths(inputs.random(self.experts, projected)) if self.up_bias else None,
            inputs.random(self.experts, self.width) if self.down_bias else None,
            self.activation.apply if self.own_activation else self.activation,
        )

    def _weight(self, inputs: Inputs, outputs: int, width: int) -> Tensor:
        if self.transposed:
            return inputs.random(self.experts, width, outputs).mul_(width**-0.5).mT
        return inputs.random(self.experts, outputs, width).mul_(width**-0.5)


def _in_eighths(tensor: Tensor) -> Tensor:
    return tensor.mul_(8).round_().div_(8)


_GPT_OSS = ExpertsCase(4, 4, 96, 96, GPT_OSS, up_bias=True, down_bias=True, transposed=True)
CASES = {
    "Qwen3": ExpertsCase(),
    "gpt-oss": _GPT_OSS,
    "expert parallel": replace(_GPT_OSS, top_k=2, skips=True),
    "no gate": ExpertsCase(4, activation=Activation("relu2", gated=False)),
    "own gate": ExpertsCase(4, own_activation=True, skips=True),
    "one expert for each token": ExpertsCase(2, 1),
    # Each expert gives a token one rounded value. With few experts, its error would pass for bias.
    "a width of 1": ExpertsCase(32, 32, 32, 1),
    "odd widths": ExpertsCase(3, 3, 37, 51, Activation("gelu_tanh"), up_bias=True),
}
#: scripts/cross_compile.py compiles these. Together they reach every kernel, and each height of tile.
COMPILED = {
    name: replace(_GPT_OSS, experts=experts, width=2880, intermediate=2880)
    for name, experts in (
        ("gpt-oss", 32),
        ("some tokens for each expert", 512),
        ("few tokens for each expert", 4096),
    )
}


def timed(model: ModelShape) -> dict[str, ExpertsCase]:
    case = ExpertsCase(model.experts, model.active_experts, model.hidden, model.expert_intermediate)
    return {"gated": case} if model.experts else {}


def trial(backend: ExpertsBackend, kind: ExpertsKind, inputs: Inputs) -> Iterator[Sample]:
    """It has few experts and narrow weights, since a float64 copy of the real ones may not fit."""
    # With too few distinct rows or channels, rounding errors would not average out, and would pass for bias.
    experts = min(max(kind.top_k, 3), 8)
    width, intermediate = (
        size if 16 <= size < _WIDTH_PERIOD else _WIDTH_PERIOD + size % _WIDTH_PERIOD
        for size in (kind.width, kind.intermediate)
    )
    activation = kind.activation or Activation("silu", kind.gated)
    options = kind.up_bias, kind.down_bias, kind.transposed, kind.activation is None
    case = ExpertsCase(experts, kind.top_k, width, intermediate, activation, *options, skips=True)
    short, middle, _ = (max(rows * experts // kind.top_k, 1) for rows in HEIGHTS.values())
    for tokens in (short, short + 1, middle + 1):
        yield case.sample(inputs, tokens)

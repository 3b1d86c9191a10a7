"""Sample RMSNorm calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.norm import WIDEST_HEAD
from rocm_accel.ops.norm.call import NormCall, NormForm, NormKind
from rocm_accel.ops.norm.reference import reference_norm
from rocm_accel.routing.samples import SAMPLE_BATCH, Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import epsilon
from rocm_accel.running.binding import run_on

#: It is large, so that a kernel that ignores it is wrong.
_EPS = 0.05


@dataclass(frozen=True)
class NormCase(Case):
    width: int
    #: With heads, the input is 4D and transposed, as in Gemma 3.
    heads: int = 0
    has_weight: bool = True
    zero_centered: bool = False
    cast_first: bool = False
    #: These default to the input's dtype.
    weight_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    round_to: torch.dtype | None = None

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        if self.heads:
            x = inputs.random(SAMPLE_BATCH, tokens, self.heads, self.width).transpose(1, 2)
        else:
            x = inputs.random(SAMPLE_BATCH, tokens, self.width)
        weight = inputs.random(self.width, dtype=self.weight_dtype) if self.has_weight else None
        round_to = self.round_to or (x.dtype if self.cast_first and x.element_size() == 2 else None)
        call = NormCall(x, weight, NormForm(_EPS, self.out_dtype or x.dtype, self.zero_centered, round_to))
        # In fp32, sums over thousands of terms show their order.
        tolerance = max(4 * epsilon(*(x for x in call.kind() if isinstance(x, torch.dtype))), 1e-5)
        return Sample.of(call, ["input", "weight"], run_on, _unrounded, tolerance)

    def fits_training_size(self) -> bool:
        return self.width <= 2**14


def _unrounded(call: NormCall) -> Tensor:
    return reference_norm(call._replace(form=call.form._replace(out_dtype=call.x.dtype, round_to=None)))


CASES = {
    "Llama": NormCase(4096, cast_first=True),
    "gpt-oss": NormCase(2880),
    "Gemma": NormCase(1152, zero_centered=True),
    "heads": NormCase(128, heads=8, cast_first=True),
    "Gemma's heads": NormCase(256, heads=4, zero_centered=True),
    "no weight": NormCase(128, heads=2, has_weight=False),
    "fp32 weight": NormCase(768, weight_dtype=torch.float32),
    "fp32 weight and result": NormCase(
        768, cast_first=True, weight_dtype=torch.float32, out_dtype=torch.float32
    ),
    "odd width": NormCase(769),
    "wide": NormCase(12288),
    "very wide": NormCase(2**16 + 8),
}
#: scripts/cross_compile.py compiles these. The pattern finds the kernels' lines that move little data.
COMPILED = {
    **{name: CASES[name] for name in ("Llama", "Gemma", "Gemma's heads")},
    "Llama 70B": NormCase(8192, cast_first=True),
    "extreme width": NormCase(2**16),
}
SMALL_TRAFFIC = r"_load_gain|store\(partial_sums|sum\(total"


def timed(model: ModelShape) -> dict[str, NormCase]:
    return {
        "rows": NormCase(model.hidden, cast_first=True),
        "heads": NormCase(model.head_dim, model.heads, cast_first=True),
    }


def trial(backend: Any, kind: NormKind, inputs: Inputs) -> Iterator[Sample]:
    dtypes = kind.weight_dtype, kind.out_dtype, kind.round_to
    # Narrow rows need many tokens to show a bias. But with only a few channels, all the long sums of the
    # weight's gradient could cancel, and leave nothing to measure their error against.
    tokens = max(3, 1024 // kind.width + 1) if kind.width >= 8 else 3
    # Transposed heads take kernels of their own.
    for heads in (0, 2) if kind.width <= WIDEST_HEAD else (0,):
        case = NormCase(kind.width, heads, kind.weight_dtype is not None, kind.zero_centered, False, *dtypes)
        yield case.sample(inputs, tokens)

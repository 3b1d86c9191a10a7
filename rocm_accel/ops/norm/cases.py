"""Sample RMSNorm calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.norm import WIDEST_HEAD
from rocm_accel.ops.norm.call import AnyNormCall, Gating, NormForm, NormKind, norm_call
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
    gate_dtype: torch.dtype | None = None
    #: A row has this many parts of ``width`` elements.
    groups: int = 1
    gating: Gating | None = None

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        width, gate, gating = self.width * self.groups, None, self.gating
        if self.heads:
            x = inputs.random(SAMPLE_BATCH, tokens, self.heads, width).transpose(1, 2)
        else:
            x = inputs.random(SAMPLE_BATCH, tokens, width)
        weight = inputs.random(width, dtype=self.weight_dtype) if self.has_weight else None
        round_to = self.round_to or (x.dtype if self.cast_first and x.element_size() == 2 else None)
        if gating:
            # Models cut the gate from a wider projection.
            gate = inputs.random(*x.shape[:-1], 2 * width, dtype=self.gate_dtype)[..., width:]
            if self.cast_first and not gating.is_first:
                gating = gating._replace(round_to=round_to)
        form = NormForm(_EPS, self.out_dtype or x.dtype, self.zero_centered, round_to, self.groups, gating)
        call = norm_call(x, weight, gate, form)
        # In fp32, sums over thousands of terms show their order.
        tolerance = max(4 * epsilon(*(x for x in call.kind() if isinstance(x, torch.dtype))), 1e-5)
        return Sample.of(call, ["input", "weight", "gate"][: len(call) - 1], run_on, _unrounded, tolerance)

    def fits_training_size(self) -> bool:
        return self.width * self.groups <= 2**14


def _unrounded(call: AnyNormCall) -> Tensor:
    gating = call.form.gating and call.form.gating._replace(round_to=None)
    form = call.form._replace(out_dtype=call.x.dtype, round_to=None, gating=gating)
    return reference_norm(call._replace(form=form))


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
    "Qwen3.5's gate": NormCase(128, heads=4, cast_first=True, gating=Gating()),
    "Kimi's gate": NormCase(128, heads=2, gating=Gating("sigmoid")),
    "Mamba 2's gate": NormCase(1536, cast_first=True, gating=Gating(is_first=True)),
    "gate and groups": NormCase(960, cast_first=True, groups=3, gating=Gating(is_first=True)),
    "fp32 gate": NormCase(192, heads=2, gate_dtype=torch.float32, gating=Gating()),
    "groups": NormCase(256, cast_first=True, groups=2),
}
#: scripts/cross_compile.py compiles these. The pattern finds the kernels' lines that move little data.
COMPILED = {
    **{name: CASES[name] for name in ("Llama", "Gemma", "Gemma's heads")},
    **{name: CASES[name] for name in ("Qwen3.5's gate", "Kimi's gate", "gate and groups")},
    "Bamba": NormCase(8192, cast_first=True, gating=Gating(is_first=True)),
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
    dtypes = kind.weight_dtype, kind.out_dtype, kind.round_to, kind.gate_dtype
    # Narrow rows need many tokens to show a bias. But with only a few channels, all the long sums of the
    # weight's gradient could cancel, and leave nothing to measure their error against.
    tokens = max(3, 1024 // kind.width + 1) if kind.width >= 8 else 3
    # Transposed heads take kernels of their own.
    for heads in (0, 2) if kind.width <= WIDEST_HEAD else (0,):
        flags = kind.weight_dtype is not None, kind.zero_centered, False
        yield NormCase(kind.width, heads, *flags, *dtypes, kind.groups, kind.gating).sample(inputs, tokens)

"""Sample calls of the causal convolution."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.conv.call import ConvCall, ConvForm, ConvKind
from rocm_accel.ops.conv.reference import reference_conv
from rocm_accel.routing.samples import SAMPLE_BATCH, Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import epsilon
from rocm_accel.running.binding import run_on

_SILU = ConvForm("silu")


@dataclass(frozen=True)
class ConvCase(Case):
    channels: int
    taps: int = 4
    form: ConvForm = _SILU
    has_bias: bool = False
    has_documents: bool = False
    #: With a state, the call has one token for each of its rows.
    state_length: int = 0
    #: The projection has this many other columns, as in Mamba.
    other_columns: int = 0
    #: These default to the input's dtype.
    weight_dtype: torch.dtype | None = None
    bias_dtype: torch.dtype | None = None
    state_dtype: torch.dtype | None = None

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        rows, length = (tokens, 1) if self.state_length else (SAMPLE_BATCH, tokens)
        x = inputs.random(rows, length, self.other_columns + self.channels)[..., self.other_columns :].mT
        weight = inputs.random(self.channels, self.taps, dtype=self.weight_dtype) / 2
        bias = inputs.random(self.channels, dtype=self.bias_dtype) if self.has_bias else None
        # About one token in three begins a document, so that some are shorter than the filter.
        documents = (inputs.random(rows, length) > 0.5).cumsum(1).int() if self.has_documents else None
        call = ConvCall(x, weight, bias, documents, None, self.form)
        if self.state_length:
            call = call._replace(state=inputs.random(*x.shape[:2], self.state_length, dtype=self.state_dtype))
        # In fp32, sums over thousands of tokens show their order.
        tolerance = max(4 * epsilon(*(x for x in call.kind() if isinstance(x, torch.dtype))), 1e-5)
        if not self.state_length:
            return Sample.of(call, ["input", "weight", "bias"], run_on, reference_conv, tolerance)

        def on_backend(backend: Any) -> list[Tensor]:
            return _step(call, None, lambda call: run_on(backend, call))

        return Sample({}, [call], on_backend, lambda: _step(call, torch.float64, reference_conv), tolerance)

    def shrunk(self) -> ConvCase:
        return replace(self, channels=self.channels // 32 | self.channels % 2)


def _step(call: ConvCall, dtype: torch.dtype | None, run: Any) -> list[Tensor]:
    """Gives the result and the new state, and leaves the call's own state as it was."""
    assert call.state is not None
    state = call.state.to(dtype, copy=True)
    return [run(call._replace(x=call.x.to(dtype), state=state)), state]


CASES = {
    "Qwen3.5": ConvCase(6144),
    "packed": ConvCase(2048, has_documents=True),
    "Mamba 2": ConvCase(2304, has_bias=True, other_columns=2080),
    "LFM2": ConvCase(2048, 3, ConvForm(), has_documents=True),
    "two taps": ConvCase(1024, 2, has_bias=True),
    "dilation": ConvCase(1024, form=ConvForm("silu", 3), has_documents=True),
    "fp32 weights": ConvCase(1024, has_bias=True, weight_dtype=torch.float32, bias_dtype=torch.float32),
    "odd width": ConvCase(769, other_columns=3),
    "seven taps": ConvCase(512, 7),
    "a step": ConvCase(6144, state_length=4),
    "a step on a short state": ConvCase(769, 3, ConvForm(), has_bias=True, state_length=2),
}
#: scripts/cross_compile.py compiles these. The pattern finds the kernels' lines that move little data.
COMPILED = {
    **{name: CASES[name] for name in ("Qwen3.5", "packed", "Mamba 2", "LFM2")},
    "extremely short, as in a step": CASES["a step"],
}
SMALL_TRAFFIC = r"_load_taps|_load_bias|_load_document|sum\(total"


def timed(model: ModelShape) -> dict[str, ConvCase]:
    return {"twice the model's width": ConvCase(2 * model.hidden)}


def trial(backend: Any, kind: ConvKind, inputs: Inputs) -> Iterator[Sample]:
    dtypes = kind.weight_dtype, kind.bias_dtype, kind.state_dtype
    options = kind.bias_dtype is not None, kind.has_documents, kind.state_length, 0
    case = ConvCase(kind.channels, kind.taps, kind.form, *options, *dtypes)
    # A row is long enough to be split among programs. Narrow steps need many rows to show a bias.
    tokens = max(2, 2048 // kind.channels) if kind.state_length else 24 * min(kind.form.dilation, 8)
    yield case.sample(inputs, tokens)

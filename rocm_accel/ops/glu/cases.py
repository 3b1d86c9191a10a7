"""Sample calls of the gated activations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rocm_accel.ops.glu.call import GluCall, GluForm, GluKind
from rocm_accel.ops.glu.reference import reference_glu
from rocm_accel.routing.samples import SAMPLE_BATCH, Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import epsilon
from rocm_accel.running.binding import run_on


@dataclass(frozen=True)
class GluCase(Case):
    width: int
    form: GluForm
    halves: bool = False

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        gate = inputs.random(SAMPLE_BATCH, tokens, 2 * self.width if self.halves else self.width)
        call = GluCall(gate, None if self.halves else inputs.random(*gate.shape), self.form)
        # A GPU's fast exponential is a few units in the last place off in fp32.
        tolerance = max(4 * epsilon(inputs.dtype), 4e-6)
        return Sample.of(call, ["input"] if self.halves else ["gate", "up"], run_on, reference_glu, tolerance)


_SILU = GluForm("silu")
CASES = {
    "Llama": GluCase(2048, _SILU),
    "Gemma": GluCase(1728, GluForm("gelu_tanh")),
    "GELU": GluCase(704, GluForm("gelu")),
    "halves": GluCase(1024, _SILU, halves=True),
    "halves, GELU": GluCase(1152, GluForm("gelu"), halves=True),
    "halves, approximate GELU": GluCase(96, GluForm("gelu_tanh"), halves=True),
    "halves, up first": GluCase(256, GluForm("silu", up_first=True), halves=True),
    "halves, odd width": GluCase(769, _SILU, halves=True),
}
#: scripts/cross_compile.py compiles these. No line of the kernels moves little data.
COMPILED = {
    "Llama": GluCase(14336, _SILU),
    "Gemma": GluCase(6912, GluForm("gelu_tanh")),
    "halves": GluCase(65536, GluForm("gelu"), halves=True),
}
SMALL_TRAFFIC = "(?!)"


def timed(model: ModelShape) -> dict[str, GluCase]:
    return {
        "two tensors": GluCase(model.intermediate, _SILU),
        "halves": GluCase(model.intermediate, _SILU, True),
    }


def trial(backend: Any, kind: GluKind, inputs: Inputs) -> Iterator[Sample]:
    # Narrow rows need many tokens to show a bias.
    yield GluCase(kind.width, kind.form, kind.halves).sample(inputs, tokens=max(2, 1024 // kind.width + 1))

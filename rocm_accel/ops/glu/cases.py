"""Sample calls of the gated activations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rocm_accel.ops.glu.call import GluCall, GluForm, GluKind
from rocm_accel.ops.glu.reference import reference_glu
from rocm_accel.routing.samples import Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import epsilon
from rocm_accel.running.binding import run_on

_BATCH = 2


@dataclass(frozen=True)
class GluCase(Case):
    width: int
    form: GluForm
    halves: bool = False

    def call(self, inputs: Inputs, tokens: int) -> GluCall:
        if self.halves:
            return GluCall(inputs.random(_BATCH, tokens, 2 * self.width), None, self.form)
        gate, up = (inputs.random(_BATCH, tokens, self.width) for _ in range(2))
        return GluCall(gate, up, self.form)

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        call = self.call(inputs, tokens)
        return Sample(
            {"input": call.gate} if call.up is None else {"gate": call.gate, "up": call.up},
            [call],
            lambda backend, gate, up=None: [run_on(backend, GluCall(gate, up, self.form))],
            lambda gate, up=None: [reference_glu(GluCall(gate, up, self.form))],
            # A GPU's fast exponential is a few units in the last place off in fp32.
            max(4 * epsilon(inputs.dtype), 4e-6),
        )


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
#: For scripts/cross_compile.py, with the lines of the kernels that move little data: there are none.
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

"""Sample calls of a low-rank adapter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.ops.lora import runner
from rocm_accel.ops.lora.call import LoraCall, LoraForm, LoraKind, Pending
from rocm_accel.ops.lora.reference import reference_lora
from rocm_accel.routing.samples import SAMPLE_BATCH, Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import epsilon


@dataclass(frozen=True)
class LoraCase(Case):
    """A dtype that is None is the sample's own."""

    inputs: int = 512
    outputs: int = 384
    rank: int = 16
    input_dtype: torch.dtype | None = None
    adapter_dtype: torch.dtype | None = None
    precision: torch.dtype | None = None
    result: torch.dtype | None = None
    has_bias: bool = False
    dropout: float = 0.0

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        def weight(rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
            # Dividing by a power of two gives wider inputs the same values. It makes products of about 1.
            return inputs.random(rows, columns, dtype=dtype) / 2 ** (columns.bit_length() // 2)

        x = inputs.random(SAMPLE_BATCH, tokens, self.inputs, dtype=self.input_dtype)
        a = weight(self.rank, self.inputs, self.adapter_dtype)
        b = weight(self.outputs, self.rank, self.adapter_dtype)
        bias = inputs.random(self.outputs, dtype=self.adapter_dtype) if self.has_bias else None
        keep = inputs.random(*x.shape) > -0.5 if self.dropout else None
        form = LoraForm(self.precision or inputs.dtype, self.result or x.dtype, a.dtype)
        base = weight(self.outputs, self.inputs, form.result)

        def finish(pending: Pending) -> Tensor:
            x, add_adapter = pending
            dtype = torch.float64 if x.dtype is torch.float64 else form.result
            return add_adapter(F.linear(x.to(dtype), base.to(dtype)))

        coarsest = epsilon(x.dtype, a.dtype, form.precision, form.result)
        return Sample.of(
            LoraCall(x, a, b, bias, keep, 0.75, self.dropout, form),
            ["input", "A", "B", "bias"],
            lambda backend, call: finish(runner.bind(backend, call)(*call[:5])),
            lambda call: finish(reference_lora(call)),
            max(4 * coarsest, 2e-5),
        )

    def shrunk(self) -> LoraCase:
        return replace(self, inputs=self.inputs // 4 | self.inputs % 2, outputs=self.outputs // 4)


_FP32 = torch.float32
CASES = {
    "adapters in the model's dtype": LoraCase(),
    "fp32 adapters under autocast": LoraCase(adapter_dtype=_FP32),
    "fp32 adapters without autocast": LoraCase(adapter_dtype=_FP32, precision=_FP32),
    "an fp32 model under autocast, as in QLoRA": LoraCase(input_dtype=_FP32, adapter_dtype=_FP32),
    "fp32 throughout": LoraCase(input_dtype=_FP32, adapter_dtype=_FP32, precision=_FP32),
    "dropout and a bias": LoraCase(adapter_dtype=_FP32, has_bias=True, dropout=0.25),
    "odd sizes": LoraCase(inputs=331, outputs=268, rank=5),
    "a high rank": LoraCase(rank=160),
}
#: scripts/cross_compile.py compiles these.
COMPILED = {
    "under autocast, with dropout": LoraCase(4096, 14336, adapter_dtype=_FP32, dropout=0.25),
    "without autocast": LoraCase(14336, 4096, rank=64, adapter_dtype=_FP32, precision=_FP32),
}


def timed(model: ModelShape) -> dict[str, LoraCase]:
    return {"under autocast": LoraCase(model.hidden, model.intermediate, adapter_dtype=_FP32)}


def trial(backend: Any, kind: LoraKind, inputs: Inputs) -> Iterator[Sample]:
    dtypes = kind.dtype, kind.adapter_dtype, kind.precision, kind.result
    case = LoraCase(1040, 272, kind.rank, *dtypes, has_bias=True, dropout=0.25 * kind.has_dropout)
    # Both the inputs and the tokens are enough for their sums to be split.
    sample = case.sample(inputs, tokens=520 if kind.device.type == "cuda" else 24)
    # A program may have let BLAS take fp32 products in TF32 or bf16.
    is_blas = torch.float32 in (kind.precision, kind.result)
    yield sample._replace(tolerance=4 * epsilon(torch.bfloat16)) if is_blas else sample

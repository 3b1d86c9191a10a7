"""Sample RoPE calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rocm_accel.ops.rope.backends.base import RopeBackend
from rocm_accel.ops.rope.call import RopeCall, RopeForm, RopeKind, shape_in_layout
from rocm_accel.ops.rope.reference import reference_rope
from rocm_accel.ops.shared.precision import working_dtype
from rocm_accel.routing.samples import SAMPLE_BATCH, Case, Inputs, ModelShape, Sample
from rocm_accel.routing.tolerance import epsilon
from rocm_accel.running.binding import run_on

_OFFSETS = (3, 0, 1)
_TRIAL_TOKENS = 8


@dataclass(frozen=True)
class RopeCase(Case):
    form: RopeForm
    heads: tuple[int, ...] = (32, 8)
    head_dim: int = 128
    angles: bool = False
    per_row: bool = False
    offsets: bool = False
    packed: bool = False
    #: This defaults to the tensors' dtype, but angles are fp32.
    table_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None

    def sample(self, inputs: Inputs, tokens: int) -> Sample:
        # Context parallelism cuts each sequence in halves, and an image has whole rows.
        form, length = self.form, max(tokens - tokens % 4, 4)
        batch = 1 if form.layout == "thd" else SAMPLE_BATCH
        tensors = tuple(self._tensor(inputs, length, heads) for heads in self.heads)
        documents = [0, 2, length // 4 * 2, length]
        columns = form.width // 2 if form.per_pair else form.width
        rows = (batch,) if self.per_row else ()
        table_dtype = self.table_dtype or (torch.float32 if self.angles else None)
        cos, sin = inputs.random(2, *rows, form.cp_size * length + max(_OFFSETS), columns, dtype=table_dtype)

        def integers(values: list[int] | tuple[int, ...]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=inputs.device)

        call = RopeCall.of(
            tensors,
            cos,
            None if self.angles else sin,
            form,
            self.out_dtype or inputs.dtype,
            cu_seqlens=integers(documents) * form.cp_size if self.packed else None,
            offsets=integers(_OFFSETS if self.packed else _OFFSETS[:batch]) if self.offsets else None,
        )
        return Sample.of(
            call,
            ["query", "key"],
            run_on,
            lambda call: reference_rope(call, working_dtype(call.first.dtype)),
            4 * epsilon(inputs.dtype, call.out_dtype, cos.dtype),
        )

    def shrunk(self) -> RopeCase:
        return replace(
            self, heads=tuple(3 if count % 3 == 0 else max(count // 16, 1) for count in self.heads)
        )

    def _tensor(self, inputs: Inputs, length: int, heads: int) -> Tensor:
        if self.form.layout == "bhsd":
            # The heads of a token lie together, as in a model.
            return inputs.random(SAMPLE_BATCH, length, heads, self.head_dim).transpose(1, 2)
        return inputs.random(*shape_in_layout(self.form.layout, SAMPLE_BATCH, length, heads, self.head_dim))


def _megatron(form: RopeForm, head_dim: int = 128) -> RopeCase:
    return RopeCase(form, (32,), head_dim, angles=True, packed=form.layout == "thd")


_LLAMA = RopeForm("bhsd", 128)
_SBHD = RopeForm("sbhd", 128)
_YARN = RopeForm("sbhd", 64, scale=1.35)
CASES = {
    "transformers": RopeCase(_LLAMA),
    "transformers, tables by row": RopeCase(_LLAMA, per_row=True),
    "transformers, heads of 64": RopeCase(RopeForm("bhsd", 64, per_pair=True), (12, 12), 64),
    "transformers, heads of 64 by row": RopeCase(RopeForm("bhsd", 64), head_dim=64, per_row=True),
    "transformers, heads of 256": RopeCase(RopeForm("bhsd", 256), (8, 4), 256),
    "transformers, 20 of 80 channels": RopeCase(RopeForm("bhsd", 20), head_dim=80),
    "transformers, interleaved": RopeCase(RopeForm("bhsd", 128, True, True)),
    "transformers, interleaved to halves": RopeCase(RopeForm("bhsd", 64, True), (4, 1), 64),
    "transformers, reversed": RopeCase(RopeForm("bhsd", 64, reverse=True), (4, 4), 64),
    "transformers, the last half": RopeCase(RopeForm("bhsd", 32, per_pair=True, trailing=True), (4, 2), 64),
    "transformers, fp32 results": RopeCase(RopeForm("bhsd", 64), (4, 2), 64, out_dtype=torch.float32),
    "batch first": RopeCase(RopeForm("bshd", 128)),
    "batch first, tables by row": RopeCase(RopeForm("bshd", 64), (4, 2), 64, per_row=True),
    "one sequence": RopeCase(RopeForm("thd", 64), (4, 2), 64),
    "packed, cos and sin": RopeCase(RopeForm("thd", 64), (4, 2), 64, packed=True),
    "Megatron": _megatron(_SBHD),
    "Megatron, heads of 64": _megatron(RopeForm("sbhd", 64), 64),
    "Megatron, batch first": _megatron(RopeForm("bshd", 128)),
    "Megatron, query and key": RopeCase(_SBHD, angles=True),
    "Megatron, cos and sin": RopeCase(_SBHD, (32,)),
    "Megatron, tables by row": RopeCase(RopeForm("sbhd", 64), (4, 2), 64, per_row=True),
    "Megatron, half of a head": _megatron(RopeForm("sbhd", 64)),
    "Megatron, interleaved": _megatron(RopeForm("sbhd", 128, True, True)),
    "Megatron, offsets": replace(_megatron(_SBHD), offsets=True),
    "Megatron, context parallel": _megatron(_SBHD._replace(cp_size=2, cp_rank=1)),
    "Megatron, packed": _megatron(RopeForm("thd", 128)),
    "Megatron, YaRN": _megatron(_YARN, 64),
    "Megatron, latent attention, packed": _megatron(_YARN._replace(layout="thd", interleaved=True), 64),
    "image": RopeCase(RopeForm("bshd", 32, image_width=2), (8,), 64),
}
#: scripts/cross_compile.py compiles these. The pattern finds the lines that read tables and bounds.
COMPILED = {
    **{
        f"{layout} {heads}x{width}": replace(_megatron(RopeForm(layout, width), width), heads=(heads,))
        for layout in ("sbhd", "thd")
        for heads, width in ((32, 128), (8, 128), (64, 64))
    },
    **{name: CASES[name] for name in ("Megatron, query and key", "Megatron, YaRN", "transformers")},
    "Llama 3.2": RopeCase(RopeForm("bhsd", 64), head_dim=64),
    "gpt-oss": RopeCase(RopeForm("bhsd", 64, per_pair=True), (64, 8), 64),
}
SMALL_TRAFFIC = "_load_table|cu_seqlens|offsets"


def timed(model: ModelShape) -> dict[str, RopeCase]:
    return {
        name: replace(_megatron(RopeForm(layout, model.head_dim), model.head_dim), heads=(model.heads,))
        for name, layout in (("dense", "sbhd"), ("packed", "thd"))
    }


def trial(backend: RopeBackend, kind: RopeKind, inputs: Inputs) -> Iterator[Sample]:
    options = kind.angles, kind.per_row, kind.offsets, kind.packed, kind.table_dtype, kind.out_dtype
    yield RopeCase(kind.form, kind.heads, kind.head_dim, *options).sample(inputs, _TRIAL_TOKENS)
    sequences = len(_OFFSETS) if kind.packed else 1 if kind.form.layout == "thd" else SAMPLE_BATCH
    for tokens, heads in backend.larger_trials(kind):
        # A sample rounds its length down to a multiple of 4.
        yield RopeCase(kind.form, heads, kind.head_dim, *options).sample(inputs, tokens // sequences + 4)

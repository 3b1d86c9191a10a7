"""The calls that ``verify`` makes: the forms that the hosts use, and those on which kernels have failed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rocm_accel import attention
from rocm_accel.ops.attention.call import AttentionCall, Segments, Window
from rocm_accel.ops.attention.reference import reference_attention
from rocm_accel.ops.rope import runner
from rocm_accel.ops.rope.call import RopeCall, RopeForm, shape_in_layout
from rocm_accel.ops.rope.reference import reference_rope
from rocm_accel.settings import DIRECT

Random = Callable[..., Tensor]
Function = Callable[..., Sequence[Tensor] | None]
#: So that a kernel's dropout code runs, and drops nothing. Vetting shows that both passes drop the same.
_NO_REAL_DROPOUT = 1e-9


class Check(NamedTuple):
    names: Sequence[str]
    inputs: Sequence[Tensor]
    ours: Function
    exact: Function


def _documents(tokens: int) -> list[int]:
    return [1, tokens // 4 - 1, tokens - tokens // 4]


def _bounds(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


class RopeCase(NamedTuple):
    form: RopeForm
    heads: tuple[int, ...] = (32, 8)
    head_dim: int = 128
    angles: bool = False
    per_row: bool = False
    offsets: bool = False

    def check(self, random: Random, length: int) -> Check:
        form, length = self.form, length - length % 4
        shapes = [shape_in_layout(form.layout, 2, length, heads, self.head_dim) for heads in self.heads]
        # As in a model: the heads of a token lie together.
        tensors = [
            random(*shape) if form.layout != "bhsd" else random(2, length, *shape[1::2]).transpose(1, 2)
            for shape in shapes
        ]
        device = tensors[0].device
        columns = form.width // 2 if form.per_pair else form.width
        cos, sin = random(2, *[2] * self.per_row, form.cp_size * length + 3, columns)
        call = RopeCall(
            (),
            cos.float() if self.angles else cos,
            None if self.angles else sin,
            form,
            cos.dtype,
            cu_seqlens=_bounds(_documents(length), device) if form.layout == "thd" else None,
            offsets=torch.tensor([3, 0], dtype=torch.int32, device=device) if self.offsets else None,
        )
        return Check(
            ("query", "key")[: len(tensors)],
            tensors,
            lambda *xs: runner.run(DIRECT, call._replace(tensors=xs)),
            lambda *xs: reference_rope(call._replace(tensors=xs)),
        )


class AttentionCase(NamedTuple):
    window: Window
    packed: bool = False
    #: Query and key heads; then the channels of keys and of values.
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int] = (128, 128)
    #: The queries as a share of the keys. Zero is one query.
    queries: float = 1.0
    extra: str = ""

    def check(self, random: Random, length: int) -> Check:
        keys = _documents(length) if self.packed else [length]
        queries = [max(int(count * self.queries), 1) for count in keys]
        (heads, key_heads), (key_dim, value_dim) = self.heads, self.dims
        window = Window(*(bound and length // bound for bound in self.window))

        def tokens(lengths: list[int], *shape: int) -> Tensor:
            if self.extra == "sequence first":
                return random(sum(lengths), 2, *shape).transpose(0, 1)
            return random(*[2] * (not self.packed), sum(lengths), *shape)

        inputs = {
            "query": tokens(queries, heads, key_dim),
            "key": tokens(keys, key_heads, key_dim),
            "value": tokens(keys, key_heads, value_dim),
        }
        if self.extra == "values apart":
            inputs["value"] = inputs["value"].transpose(1, 2).contiguous().transpose(1, 2)
        elif self.extra in ("bias", "sinks"):
            inputs[self.extra] = random(heads) if self.extra == "sinks" else random(2, heads, *queries, *keys)
        segments = Segments.of(queries, keys, inputs["key"].device) if self.packed else None

        def ours(q: Tensor, k: Tensor, v: Tensor, extra: Tensor | None = None) -> list[Tensor]:
            out = attention(
                *(q, k, v),
                window=window,
                bias=extra if self.extra == "bias" else None,
                sinks=extra if self.extra == "sinks" else None,
                dropout=_NO_REAL_DROPOUT * (self.extra == "dropout"),
                cu_seqlens_q=segments and segments.cu_queries,
                cu_seqlens_k=segments and segments.cu_keys,
            )
            return [out]

        def exact(q: Tensor, k: Tensor, v: Tensor, extra: Tensor | None = None) -> list[Tensor]:
            bias = extra if self.extra == "bias" else None
            call = AttentionCall(q, k, v, key_dim**-0.5, window, segments, bias)
            return [reference_attention(call, extra if self.extra == "sinks" else None)[0]]

        return Check(list(inputs), list(inputs.values()), ours, exact)


def _megatron(layout: str = "sbhd", head_dim: int = 128, **form: int) -> RopeCase:
    return RopeCase(RopeForm(layout, head_dim)._replace(**form), (32,), head_dim, angles=True)  # type: ignore[arg-type]


_LLAMA = RopeForm("bhsd", 128)
_ROPE = {
    "transformers": RopeCase(_LLAMA),
    "transformers, tables by row": RopeCase(_LLAMA, per_row=True),
    "transformers, heads of 64": RopeCase(RopeForm("bhsd", 64, per_pair=True), (12, 12), 64),
    "transformers, heads of 64 by row": RopeCase(RopeForm("bhsd", 64), head_dim=64, per_row=True),
    "transformers, heads of 256": RopeCase(RopeForm("bhsd", 256), (8, 4), 256),
    "transformers, 20 of 80 channels": RopeCase(RopeForm("bhsd", 20), head_dim=80),
    "transformers, interleaved": RopeCase(RopeForm("bhsd", 128, True, True)),
    "batch first": RopeCase(RopeForm("bshd", 128)),
    "Megatron": _megatron(),
    "Megatron, heads of 64": _megatron(head_dim=64),
    "Megatron, batch first": _megatron("bshd"),
    "Megatron, query and key": RopeCase(RopeForm("sbhd", 128), angles=True),
    "Megatron, cos and sin": _megatron()._replace(angles=False),
    "Megatron, half of a head": _megatron(width=64),
    "Megatron, interleaved": _megatron(interleaved=True, interleaved_out=True),
    "Megatron, offsets": _megatron()._replace(offsets=True),
    "Megatron, context parallel": _megatron(cp_size=2, cp_rank=1),
    "Megatron, packed": _megatron("thd"),
    "image": RopeCase(RopeForm("bshd", 32, image_width=2), (8,), 64),
}
#: A bound is the length over this number.
_MASKS = {"full": Window(), "causal": Window(None, 0), "window": Window(8, 0), "band": Window(8, 16)}
_CAUSAL = AttentionCase(_MASKS["causal"])
_ATTENTION = {
    **{name: AttentionCase(window) for name, window in _MASKS.items()},
    **{f"{name}, packed": AttentionCase(window, packed=True) for name, window in _MASKS.items()},
    "causal, equal heads": _CAUSAL._replace(heads=(4, 4)),
    "causal, packed, equal heads": _CAUSAL._replace(heads=(4, 4), packed=True),
    "full, equal heads of 64": AttentionCase(Window(), heads=(4, 4), dims=(64, 64)),
    **{f"causal, heads of {n}": _CAUSAL._replace(dims=(n, n)) for n in (64, 80, 256, 512)},
    **{f"causal, packed, heads of {n}": _CAUSAL._replace(dims=(n, n), packed=True) for n in (64, 256)},
    "causal, keys of 192 and values of 128": _CAUSAL._replace(heads=(4, 4), dims=(192, 128)),
    "causal, fewer queries": _CAUSAL._replace(queries=0.5),
    "window, fewer queries": AttentionCase(_MASKS["window"], queries=0.5),
    "causal, packed, fewer queries": _CAUSAL._replace(queries=0.5, packed=True),
    "full, packed, fewer queries": AttentionCase(Window(), queries=0.5, packed=True),
    "one query": _CAUSAL._replace(queries=0),
    **{f"causal, {extra}": _CAUSAL._replace(extra=extra) for extra in ("bias", "sinks", "dropout")},
    "window, sinks, heads of 64": AttentionCase(_MASKS["window"], dims=(64, 64), extra="sinks"),
    **{
        f"causal, {extra}": _CAUSAL._replace(heads=(4, 4), extra=extra)
        for extra in ("sequence first", "values apart")
    },
}
CASES: dict[str, dict[str, RopeCase | AttentionCase]] = {"rope": {**_ROPE}, "attention": {**_ATTENTION}}
TYPICAL = {"rope": "transformers", "attention": "causal"}
DTYPES = ("bfloat16", "float16", "float32")

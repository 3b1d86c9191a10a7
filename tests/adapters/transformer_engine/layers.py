"""A ``DotProductAttention`` call, with the same in float64."""

import inspect
from dataclasses import dataclass

import pytest
import torch
import transformer_engine.pytorch as te

from tests.adapters.transformer_engine import formulas
from tests.support import assert_near, results_and_gradients

HEADS, HEAD_DIM = 4, 16


@dataclass
class Case:
    format: str = "bshd"
    mask: str = "causal"
    window: tuple | None = None
    bottom_right_diagonal: bool | None = None
    key_heads: int = 2
    value_dim: int = HEAD_DIM
    queries: int = 12
    keys: int = 12
    #: Real lengths of the queries and of the keys, under a padding mask.
    lengths: tuple | None = None
    #: Unused tokens after each packed sequence.
    gap: int = 0
    bias: tuple | None = None
    bias_type: str = "post_scale_bias"
    softmax: str = "vanilla"
    dtype: torch.dtype = torch.float16

    def layer(self, **options):
        if self.softmax != "vanilla":
            options["softmax_type"] = self.softmax
        if self.bottom_right_diagonal is not None:
            options["bottom_right_diagonal"] = self.bottom_right_diagonal
        if not options.keys() <= inspect.signature(te.DotProductAttention).parameters.keys():
            pytest.skip("this TE lacks the option")
        return te.DotProductAttention(
            HEADS,
            (HEAD_DIM, self.value_dim),
            self.key_heads,
            qkv_format=self.format,
            attn_mask_type=self.mask,
            window_size=self.window,
            attention_type="self" if self.queries == self.keys and not self.lengths else "cross",
            **options,
        )

    def inputs(self, device):
        """q, k and v; then the bias or the sinks, if there are any."""

        def tokens(side):
            if self.format == "thd":
                return (sum(self.lengths[side]) + 3 * self.gap,)
            length = (self.queries, self.keys)[side]
            return (3, length) if self.format == "bshd" else (length, 3)

        shapes = [
            (*tokens(0), HEADS, HEAD_DIM),
            (*tokens(1), self.key_heads, HEAD_DIM),
            (*tokens(1), self.key_heads, self.value_dim),
            *([(*self.bias, self.queries, self.keys)] if self.bias else []),
        ]
        inputs = [torch.randn(shape, device=device).to(self.dtype) for shape in shapes]
        return inputs + [torch.randn(HEADS, device=device)] * (self.softmax == "learnable")

    def _storage(self, device):
        return [formulas.bounds([n + self.gap for n in side], device) for side in self.lengths]

    def run(self, layer, q, k, v, *extras, **options):
        if self.lengths:
            bounds = [formulas.bounds(side, q.device) for side in self.lengths]
            options.update(cu_seqlens_q=bounds[0], cu_seqlens_kv=bounds[1])
        if self.gap:
            options["cu_seqlens_q_padded"], options["cu_seqlens_kv_padded"] = self._storage(q.device)
        if self.bias:
            options.update(core_attention_bias=extras[0], core_attention_bias_type=self.bias_type)
        if self.softmax == "learnable":
            return torch.func.functional_call(layer, {"softmax_offset": extras[-1]}, (q, k, v), options)
        return layer(q, k, v, **options)

    def exact(self, q, k, v, *extras):
        bias = extras[0] if self.bias else None
        sinks = {"vanilla": None, "off-by-one": q.new_zeros(HEADS)}.get(self.softmax, extras and extras[-1])
        return formulas.attention(
            *(q, k, v),
            qkv_format=self.format,
            attn_mask_type=self.mask,
            window_size=self.window,
            bottom_right_diagonal=self.bottom_right_diagonal is not False,
            lengths=self.lengths,
            starts=[side.tolist() for side in self._storage("cpu")] if self.format == "thd" else None,
            bias=bias * HEAD_DIM**-0.5 if self.bias_type == "pre_scale_bias" else bias,
            sinks=sinks,
        ).flatten(-2)

    def results(self, inputs, layer=None, **options):
        layer = layer or self.layer()
        return results_and_gradients(lambda *leaves: self.run(layer, *leaves, **options), inputs)

    def exact_results(self, inputs):
        return results_and_gradients(self.exact, inputs, torch.float64)

    def check(self, device, layer=None, **options):
        inputs = self.inputs(device)
        assert_rounding_only(self.results(inputs, layer, **options), self.exact_results(inputs), self.dtype)


def assert_rounding_only(results, exact, dtype=torch.float16):
    assert_near(results, exact, 2 * torch.finfo(dtype).eps)

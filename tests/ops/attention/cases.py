"""A grid of attention calls, shared by the tests of each back end."""

from typing import NamedTuple

import torch

import rocm_accel
from tests import formulas
from tests.support import results_and_gradients


class Case(NamedTuple):
    #: A length, or the bounds of packed sequences.
    queries: int | tuple = 37
    keys: int | tuple = 37
    heads: tuple = (4, 2)
    dims: tuple = (32, 32)
    bias: tuple | None = None
    sinks: bool = False
    options: dict = {}  # noqa: RUF012

    def inputs(self, device, dtype):
        sizes = [(n[-1],) if isinstance(n, tuple) else (2, n) for n in (self.queries, self.keys)]
        shapes = [
            (*sizes[0], self.heads[0], self.dims[0]),
            *((*sizes[1], self.heads[1], d) for d in self.dims),
        ]
        shapes += [self.bias] * bool(self.bias) + [self.heads[:1]] * self.sinks
        return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]

    def _options(self, extra):
        return {
            **dict(zip(["bias"] * bool(self.bias) + ["sinks"] * self.sinks, extra, strict=True)),
            **self.options,
        }

    def ours(self, q, k, v, *extra):
        bounds = {}
        if isinstance(self.queries, tuple):
            bounds["cu_seqlens_q"] = torch.tensor(self.queries, device=q.device)
            bounds["cu_seqlens_k"] = torch.tensor(self.keys, device=q.device)
        return rocm_accel.attention(q, k, v, **bounds, **self._options(extra))

    def formula(self, q, k, v, *extra):
        if isinstance(self.queries, tuple):
            return formulas.attend_packed(q, k, v, self.queries, self.keys, **self._options(extra))
        return formulas.attend(q, k, v, **self._options(extra))

    def run(self, device, dtype):
        """Output and gradients: ours, unfused in the same dtype, and in float64."""
        inputs = self.inputs(device, dtype)
        return (
            results_and_gradients(self.ours, inputs),
            results_and_gradients(self.formula, inputs),
            results_and_gradients(self.formula, inputs, torch.float64),
        )


MASKS = {
    "full": {},
    "causal": {"causal": True},
    "causal-top-left": {"causal": True, "align": "top_left"},
    "window": {"causal": True, "window": (3, None)},
    "window-top-left": {"window": (3, 0), "align": "top_left"},
    "band": {"window": (4, 2)},
    "left-bound": {"window": (2, None), "align": "top_left"},
}
LENGTHS = {
    "square": (37, 37),
    "wide": (5, 19),
    "tall": (48, 16),
    "decode": (1, 9),
    "packed": ((0, 3, 3, 20, 21), (0, 3, 3, 20, 21)),
    "packed-unequal": ((0, 2, 9, 12, 12, 17), (0, 11, 14, 14, 18, 23)),
    "packed-decode": ((0, 1, 2, 3), (0, 7, 9, 20)),
}
CAUSAL = MASKS["causal"]
CASES = {
    **{
        f"{a}-{b}": Case(*lengths, options=mask)
        for a, lengths in LENGTHS.items()
        for b, mask in MASKS.items()
    },
    **{f"{a}-sinks": Case(*lengths, sinks=True, options=MASKS["window"]) for a, lengths in LENGTHS.items()},
    "only-itself": Case(options={"window": (0, 0)}),
    "ungrouped": Case(heads=(3, 3), options=CAUSAL),
    "one-key-head": Case(heads=(6, 1), options={**CAUSAL, "scale": 0.3}),
    "odd-head-size": Case(dims=(20, 20), options=CAUSAL),
    "narrow-values": Case(dims=(48, 32), options=CAUSAL),
    "wide-values": Case(*LENGTHS["packed"], dims=(16, 40), sinks=True),
    "bias": Case(bias=(2, 4, 37, 37)),
    "bias-causal": Case(bias=(4, 37, 37), options=CAUSAL),
    "bias-by-key": Case(5, 19, bias=(2, 1, 1, 19), sinks=True, options=MASKS["window"]),
    "bias-tall": Case(19, 5, bias=(19, 5), options=MASKS["window-top-left"]),
}

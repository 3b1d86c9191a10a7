"""Finding out what a RoPE function does by running it.

Names and signatures prove nothing: dozens of functions share Llama's, and pair channels differently,
turn the other way or read half the table.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall, RopeForm, shape_in_layout
from rocm_accel.ops.rope.reference import reference_rope

# All different, so that a table broadcast along the wrong axis cannot fit.
_BATCH, _LENGTH, _HEADS = 2, 5, (4, 3)
#: Loose enough for a function that computes in fp32. Any other rotation is off by about 1.
_TOLERANCE = 1e-4


class Parameters(NamedTuple):
    names: tuple[str, ...]
    #: Those before the tables: what is rotated.
    tensors: tuple[str, ...]
    defaults: dict[str, Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Parameters | None:
        """None unless the function takes one or two tensors, then ``cos`` and ``sin`` in either order."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None or not {"cos", "sin"} <= set(code.co_varnames[: code.co_argcount]):
            return None
        names = code.co_varnames[: code.co_argcount]
        tensors = names[: min(names.index("cos"), names.index("sin"))]
        parameters = inspect.signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return cls(names, tensors, defaults) if len(tensors) in (1, 2) else None


class Usage(NamedTuple):
    """A call without its batch size, length and heads. Each one is probed on its own."""

    tensors: int
    rank: int
    head_dim: int
    dtype: torch.dtype
    table_rank: int
    columns: int
    table_dtype: torch.dtype
    options: tuple[tuple[str, Hashable], ...]


class Behaviour(NamedTuple):
    form: RopeForm
    out_dtype: torch.dtype
    out_order: tuple[int, ...] | None


def probe(function: Callable[..., Any], parameters: Parameters, usage: Usage) -> Behaviour | None:
    if usage.table_rank not in (2, 3):
        return None
    for layout in LAYOUT_AXES:
        if len(layout) == usage.rank and (behaviour := _probe_layout(function, parameters, usage, layout)):
            return behaviour
    return None


def _probe_layout(
    function: Callable[..., Any], parameters: Parameters, usage: Usage, layout: str
) -> Behaviour | None:
    generator = torch.Generator("cpu").manual_seed(0)

    def random(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    def run(dtype: torch.dtype, table_dtype: torch.dtype) -> tuple[Tensor, ...] | None:
        inputs = [x.to(dtype, copy=True).requires_grad_() for x in tensors]
        arguments = dict(
            zip(parameters.tensors, inputs, strict=False), cos=cos.to(table_dtype), sin=sin.to(table_dtype)
        )
        try:
            # As leaves, the inputs also make a function that writes to them raise.
            result = function(**arguments, **dict(usage.options))
        except Exception:
            return None
        results = result if len(inputs) > 1 else (result,)
        if type(results) is not tuple or [getattr(y, "shape", None) for y in results] != [
            x.shape for x in inputs
        ]:
            return None
        return results if all(y.requires_grad and y.dtype == results[0].dtype for y in results) else None

    shapes = [
        shape_in_layout(layout, _BATCH, _LENGTH, heads, usage.head_dim) for heads in _HEADS[: usage.tensors]
    ]
    # Not contiguous, to show whether the function's result follows its input's layout.
    tensors = tuple(random(shape).transpose(-2, -3).contiguous().transpose(-2, -3) for shape in shapes)
    # Unrelated values: in real tables the halves are equal, which hides which of them is read.
    table_shape = (1 if layout == "thd" else _BATCH, _LENGTH, usage.columns)[-usage.table_rank :]
    cos, sin = random(table_shape), random(table_shape)

    exact = run(torch.float64, torch.float64)
    as_used = exact and run(usage.dtype, usage.table_dtype)
    if not exact or not as_used:
        return None
    for form in _candidates(layout, usage):
        expected = reference_rope(RopeCall(tensors, cos, sin, form, torch.float64))
        if all((y - wanted).abs().max() < _TOLERANCE for y, wanted in zip(exact, expected, strict=True)):
            order = tuple(range(usage.rank)) if any(y.is_contiguous() for y in as_used) else None
            return Behaviour(form, as_used[0].dtype, order)
    return None


def _candidates(layout: str, usage: Usage) -> Iterator[RopeForm]:
    tables = ((usage.columns, False), (usage.columns, True), (2 * usage.columns, True))
    pairings = ((False, False), (True, True), (True, False))
    for reverse, trailing, (width, per_pair), (interleaved, interleaved_out) in product(
        (False, True), (False, True), tables, pairings
    ):
        if 0 < width <= usage.head_dim - trailing and width % 2 == 0:
            yield RopeForm(layout, width, interleaved, interleaved_out, per_pair, trailing, reverse)

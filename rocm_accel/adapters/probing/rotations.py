"""Which rotation a RoPE function computes.

Names and signatures prove nothing: dozens of functions share Llama's, and pair channels differently,
turn the other way or read half the table.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.adapters.probing.observation import Observation, Unrecognized, Values
from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall, RopeForm, shape_in_layout
from rocm_accel.ops.rope.reference import reference_rope

# The sizes all differ, so that a table broadcast along the wrong axis cannot fit.
_BATCH, _LENGTH, _HEADS = 2, 5, (4, 3)


class Parameters(NamedTuple):
    names: tuple[str, ...]
    #: These parameters come before the tables, and take what is rotated.
    tensors: tuple[str, ...]
    defaults: dict[str, Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Parameters | None:
        """Returns None unless the function takes one or two tensors, then ``cos`` and ``sin``."""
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
    table_rank: int
    columns: int
    table_dtype: torch.dtype
    options: tuple[tuple[str, Hashable], ...]


class Behaviour(NamedTuple):
    form: RopeForm
    out_dtype: torch.dtype
    out_order: tuple[int, ...] | None


def recognise(function: Callable[..., Any], names: Sequence[str], like: Tensor, usage: Usage) -> Behaviour:
    """``names`` are those of the parameters that take what is rotated."""

    def run(cos: Tensor, sin: Tensor, *tensors: Tensor) -> Any:
        return function(**dict(zip(names, tensors, strict=False)), cos=cos, sin=sin, **dict(usage.options))

    for layout in LAYOUT_AXES:
        if len(layout) == usage.rank and usage.table_rank in (2, 3):
            # The function raises on a layout that is not its own.
            with contextlib.suppress(Unrecognized):
                if behaviour := _in_layout(run, like, usage, layout):
                    return behaviour
    raise Unrecognized("is not a rotation that we know")


def _in_layout(run: Callable[..., Any], like: Tensor, usage: Usage, layout: str) -> Behaviour | None:
    values = Values(like.device)
    shapes = [shape_in_layout(layout, _BATCH, _LENGTH, n, usage.head_dim) for n in _HEADS[: usage.tensors]]
    # They are not contiguous, to show whether the function's result follows its input's layout.
    tensors = [values.normal(*shape).transpose(-2, -3).contiguous().transpose(-2, -3) for shape in shapes]
    # The values are unrelated, since the equal halves of real tables hide which of them is read.
    table_shape = (1 if layout == "thd" else _BATCH, _LENGTH, usage.columns)[-usage.table_rank :]
    tables = values.normal(*table_shape), values.normal(*table_shape)

    exact = Observation(run, *tables, *tensors)
    as_called = Observation(
        run, *(x.to(usage.table_dtype) for x in tables), *(x.to(like.dtype) for x in tensors)
    )
    for form in _candidates(layout, usage):
        if all(
            host.is_matched_by(functools.partial(_rotate, form, host.results[0].dtype))
            for host in (exact, as_called)
        ):
            order = tuple(range(usage.rank)) if any(y.is_contiguous() for y in as_called.results) else None
            return Behaviour(form, as_called.results[0].dtype, order)
    return None


def _rotate(form: RopeForm, dtype: torch.dtype, cos: Tensor, sin: Tensor, *tensors: Tensor) -> Any:
    return tuple(y.to(dtype) for y in reference_rope(RopeCall.of(tensors, cos, sin, form, dtype)))


def _candidates(layout: str, usage: Usage) -> Iterator[RopeForm]:
    tables = ((usage.columns, False), (usage.columns, True), (2 * usage.columns, True))
    pairings = ((False, False), (True, True), (True, False))
    for reverse, trailing, (width, per_pair), (interleaved, interleaved_out) in product(
        (False, True), (False, True), tables, pairings
    ):
        if 0 < width <= usage.head_dim - trailing and width % 2 == 0:
            yield RopeForm(layout, width, interleaved, interleaved_out, per_pair, trailing, reverse)

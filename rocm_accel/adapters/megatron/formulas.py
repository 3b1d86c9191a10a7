"""Whether Megatron's functions compute what we take them for. Releases and forks differ under one name."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.adapters.megatron.translation import Options, Packing, dense_call, packed_call
from rocm_accel.adapters.probing.observation import Observation, Unrecognized, Values
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.ops.rope.reference import rotated

# The sizes all differ, so that a table broadcast along the wrong axis cannot fit.
_SIZES = (5, 2, 3)
#: These are the bounds of the sequences on one rank. Context parallelism needs even lengths.
_BOUNDS = (0, 4, 6, 12)


class Usage(NamedTuple):
    """A call without its lengths. Each one is probed on its own."""

    rank: int
    head_dim: int
    #: This says of each axis before the heads whether the angles vary along it.
    varying: tuple[bool, ...]
    width: int
    table_dtype: torch.dtype
    options: Options
    packing: Packing | None

    @classmethod
    def of(cls, t: Tensor, freqs: Tensor, options: Options, packing: Packing | None = None) -> Usage:
        varying = tuple([size > 1 for size in freqs.shape[:-2]])
        return cls(t.ndim, t.shape[-1], varying, freqs.shape[-1], freqs.dtype, options, packing)


class Behaviour(NamedTuple):
    #: Positions do not restart in each packed sequence.
    runs_on: bool
    #: Otherwise the result is laid out like the input.
    is_contiguous: bool


def recognise(function: Callable[..., Any], like: Tensor, usage: Usage) -> Behaviour:
    """``function`` has been given the usage's options, and takes the other arguments by name."""
    options, packing, values = usage.options, usage.packing, Values(like.device)
    sizes, others = _SIZES[: usage.rank - 1], {}
    rows = [size if varies else 1 for size, varies in zip(_SIZES, usage.varying, strict=False)]
    if packing:
        size, rank, has_row_for_each_token = packing
        bounds = torch.tensor(_BOUNDS, dtype=torch.int32, device=like.device) * size
        others = {"cu_seqlens": bounds, "cp_group": SimpleNamespace(size=lambda: size, rank=lambda: rank)}
        sizes, rows = (_BOUNDS[-1], 3), [_BOUNDS[-1] * size - (not has_row_for_each_token), 1]
    # It is not contiguous, to show whether the function's result follows its input's layout.
    x = values.normal(*sizes, usage.head_dim).transpose(0, 1).contiguous().transpose(0, 1)
    # The values are unrelated, since the equal halves of real tables hide which of them is read.
    angles = values.normal(*rows, 1, usage.width)
    exact, as_called = (
        Observation(lambda t, freqs: function(t=t, freqs=freqs, **others), *inputs, may_read_integers=True)
        for inputs in ((x, angles), (x.to(like.dtype), angles.to(usage.table_dtype)))
    )

    def matches(runs_on: bool) -> bool:
        def formula(t: Tensor, freqs: Tensor) -> tuple[Tensor, ...]:
            if packing:
                return rotated(packed_call(t, freqs, bounds, options, packing, runs_on))
            return rotated(call) if isinstance(call := dense_call(t, freqs, options), RopeCall) else ()

        return exact.is_matched_by(formula) and as_called.is_matched_by(formula)

    for runs_on in (True, False) if packing and packing.has_row_for_each_token else (False,):
        if matches(runs_on):
            return Behaviour(runs_on, as_called.results[0].is_contiguous())
    raise Unrecognized("is not a rotation that we know")

"""RoPE written as a product of complex numbers, as in Llama 4 and DeepSeek V2.

The table's real and imaginary parts are the cosines and sines. Restated so, it is probed like any other.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.base import code_of
from rocm_accel.adapters.probing.rotations import Parameters

PARAMETERS = Parameters(("query", "key", "cos", "sin"), ("query", "key"), {})


def is_candidate(function: Callable[..., Any]) -> bool:
    code = code_of(function)
    return code is not None and code.co_argcount == 3 and "view_as_complex" in code.co_names


def with_real_tables(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda query, key, cos, sin: function(query, key, torch.complex(cos, sin))


def real_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, ...] | None:
    """None unless the call is of two tensors and a complex table."""
    if kwargs:
        args += tuple(kwargs.get(name) for name in _names(function)[len(args) :])
    if len(args) != 3 or type(table := args[2]) is not Tensor or not table.is_complex():
        return None
    table = table.resolve_conj()
    return *args[:2], table.real, table.imag


@functools.cache
def _names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)

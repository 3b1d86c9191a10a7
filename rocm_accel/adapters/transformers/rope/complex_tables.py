"""RoPE written as a product of complex numbers, as in Llama 4 and DeepSeek V2.

The table's real and imaginary parts are the cosines and sines. Restated so, it is probed like any other.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.base import code_of
from rocm_accel.adapters.probing.rotations import Parameters
from rocm_accel.adapters.transformers.rope.translation import Translator

PARAMETERS = Parameters(("query", "key", "cos", "sin"), ("query", "key"), {})


def is_candidate(function: Callable[..., Any]) -> bool:
    code = code_of(function)
    return code is not None and code.co_argcount == 3 and "view_as_complex" in code.co_names


class ComplexTranslator(Translator):
    def _probed(self) -> Callable[..., Any]:
        return lambda query, key, cos, sin: self._function(query, key, torch.complex(cos, sin))

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor] | None:
        if kwargs:
            args += tuple(kwargs.get(name) for name in _names(self._function)[len(args) :])
        if len(args) != 3 or type(table := args[2]) is not Tensor or not table.is_complex():
            self._decline("was not called with a query, a key and complex frequencies in a plain tensor")
            return None
        table = table.resolve_conj()
        return super()._route((*args[:2], table.real, table.imag), {})


@functools.cache
def _names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)

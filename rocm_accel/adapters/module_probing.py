"""Running a host's module on values of our own, without touching the module or the user's random stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from rocm_accel.child_process import is_out_of_memory
from rocm_accel.torch_internals import MODULE_BUFFERS, MODULE_CHILDREN, MODULE_PARAMETERS, TorchDispatchMode

_OUT_OF_REACH = object()


class Unrecognized(Exception):
    """The module is not what the op replaces. The message follows its class's name."""


class _NoSurprises(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unrecognized("draws random numbers")
        if torch.Tag.data_dependent_output in func.tags:
            raise Unrecognized("looks at the values of its tensors")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def without_surprises() -> Iterator[None]:
    """Stops host code that does something for which one run cannot vouch, or that raises."""
    try:
        with _NoSurprises():
            yield
    except Exception as error:
        if isinstance(error, Unrecognized) or is_out_of_memory(error):
            raise
        raise Unrecognized("uses a tensor, a layer or a shape that a probe cannot stand in for") from error


def isolated_forward(
    forward: Callable[..., Any], module: nn.Module, members: Mapping[str, Any], x: Tensor
) -> Any:
    """``forward`` on a copy of the module that has these members, and no other tensor or layer."""
    state = {name: value.copy() if type(value) is dict else value for name, value in vars(module).items()}
    tensors = (name for name, value in vars(module).items() if isinstance(value, Tensor))
    # Entries of the instance hide those that nn.Module keeps in its own tables.
    tables = (state[table] for table in (MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_CHILDREN))
    state |= dict.fromkeys(chain(tensors, *tables), _OUT_OF_REACH)
    state |= members
    copy = object.__new__(type(module))
    vars(copy).update(state)
    with without_surprises():
        result = forward(copy, x)
    if vars(copy).keys() != state.keys() or any(vars(copy)[name] is not state[name] for name in state):
        raise Unrecognized("changes its own attributes as it runs")
    return result

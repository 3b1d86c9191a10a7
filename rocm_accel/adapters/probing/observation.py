"""What known code makes of values of our own, and whether a formula makes the same of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from rocm_accel.system.errors import is_out_of_memory
from rocm_accel.system.torch_internals import (
    MODULE_BUFFERS,
    MODULE_CHILDREN,
    MODULE_PARAMETERS,
    TorchDispatchMode,
)

_OUT_OF_REACH = object()
#: This holds in float64 too, since much code computes in fp32 whatever it is given.
_LEAST_TOLERANCE = 2e-5


class Unrecognized(Exception):
    """The code is not what the op replaces. The message follows its name."""


class Values:
    """Random tensors that are the same in every process, and leave the user's random stream alone."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self._device, self._generator = device, torch.Generator("cpu").manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64).to(self._device)

    def rows(self, rank: int, width: int, scales: Sequence[float]) -> Tensor:
        """Makes rows at each scale, on two axes where the rank allows. A clamp shows only on large ones."""
        if rank < 2 or not width:
            raise Unrecognized("was given a tensor with one axis, or with no channels")
        values = self.normal(*(*[1] * rank, 2, len(scales), width)[-rank:])
        return values * values.new_tensor(scales)[:, None]


class Observation:
    """The results of ``code(*inputs)``, and their gradients."""

    def __init__(self, code: Callable[..., Any], *inputs: Tensor, may_read_integers: bool = False) -> None:
        if not all(x.is_floating_point() for x in inputs):
            raise Unrecognized("was given a tensor that is not floating-point")
        self._inputs = [x.detach().requires_grad_() for x in inputs]
        with without_surprises(may_read_integers):
            # As leaves, the inputs also make code that writes to them raise.
            self.results = _as_tuple(code(*self._inputs))
        if not all(isinstance(y, Tensor) and y.is_floating_point() and y.requires_grad for y in self.results):
            raise Unrecognized("passes no gradient back")
        # Gradients in proportion to the inputs would cancel in a rotation and in a norm.
        values = Values(inputs[0].device, seed=1)
        # They are small, since a norm's smallest rows multiply them by thousands, which overflows fp16.
        self._grads = [(values.normal(*y.shape) / 16).to(y) for y in self.results]
        self._gradients = self._differentiate(self.results)
        #: The precision of the coarsest dtype.
        self.eps = max(torch.finfo(x.dtype).eps for x in (*inputs, *self.results))

    def is_matched_by(
        self, formula: Callable[..., Any], agree: Callable[[Tensor, Tensor], bool] = lambda *_: True
    ) -> bool:
        """Compares up to rounding. ``agree`` may ask more of each pair of results, both in float64."""
        results = _as_tuple(formula(*self._inputs))
        if [(y.shape, y.dtype) for y in results] != [(y.shape, y.dtype) for y in self.results]:
            return False
        return all(
            self._are_close(host, ours) and agree(host, ours) for host, ours in _pairs(self.results, results)
        ) and all(self._are_close(*pair) for pair in _pairs(self._gradients, self._differentiate(results)))

    def _differentiate(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return torch.autograd.grad(results, self._inputs, self._grads, materialize_grads=True)

    def _are_close(self, host: Tensor, ours: Tensor) -> bool:
        """Compares row by row, so that the large rows do not hide the small ones."""
        tolerance = 8 * self.eps + _LEAST_TOLERANCE
        return bool(((host - ours).norm(dim=-1) <= tolerance * ours.norm(dim=-1)).all())


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if type(result) is tuple else (result,)


def _pairs(host: Sequence[Tensor], ours: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """An overflow becomes a number that equals only the same overflow."""
    for pair in zip(host, ours, strict=True):
        first, second = (x.detach().double().nan_to_num(1e60, 1e50, -1e50) for x in pair)
        yield first, second


class _NoSurprises(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, may_read_integers: bool) -> None:
        super().__init__()
        self._may_read_integers = may_read_integers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unrecognized("draws random numbers")
        if torch.Tag.data_dependent_output in func.tags and (
            not self._may_read_integers or args[0].is_floating_point()
        ):
            raise Unrecognized("looks at the values of its tensors")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def without_surprises(may_read_integers: bool = False) -> Iterator[None]:
    """Stops host code that does something for which one run cannot vouch, or that raises."""
    try:
        with _NoSurprises(may_read_integers):
            yield
    except Exception as error:
        if isinstance(error, Unrecognized) or is_out_of_memory(error):
            raise
        raise Unrecognized("does not run on a small test input, so its formula is unknown") from error


def isolated(
    method: Callable[..., Any], module: nn.Module, members: Mapping[str, Any], *inputs: Tensor
) -> Any:
    """Runs ``method`` on a copy of the module that has these members, and no other tensor or layer."""
    state = {name: value.copy() if type(value) is dict else value for name, value in vars(module).items()}
    tensors = (name for name, value in vars(module).items() if isinstance(value, Tensor))
    # Entries of the instance hide those that nn.Module keeps in its own tables.
    tables = (state[table] for table in (MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_CHILDREN))
    parametrized = state[MODULE_CHILDREN].get("parametrizations") or ()
    state |= dict.fromkeys(chain(tensors, parametrized, *tables), _OUT_OF_REACH)
    state |= members
    copy: nn.Module = object.__new__(type_before_parametrizations(module))
    vars(copy).update(state)
    result = method(copy, *inputs)
    if vars(copy).keys() != state.keys() or any(vars(copy)[name] is not state[name] for name in state):
        raise Unrecognized("changes its own attributes as it runs")
    return result

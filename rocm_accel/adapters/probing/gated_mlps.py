"""Whether a module is a gated MLP, and what its parts are.

Many share Llama's attribute names, and clamp, scale or sparsify on the way.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rocm_accel.adapters.probing.observation import Observation, Unrecognized, Values, isolated
from rocm_accel.ops.glu.reference import ACTIVATIONS
from rocm_accel.system.torch_internals import MODULE_CHILDREN

Layer = Callable[[Tensor], Tensor]
_WIDTH = 96
#: The largest scale still fits into fp16.
SCALES = (0.1, 1.0, 3.0, 10.0, 100.0, 1e4)


@dataclass(frozen=True)
class Dropout:
    """A call of torch's function that drops something. A layer for dropout is called like any other."""

    p: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p)


#: A text names an attribute of the module.
Step = str | Dropout


class Structure(NamedTuple):
    """``after(activation(gate) * up)``, by the names of the module's attributes."""

    #: The projections are in the order of their calls. A single one gives both halves.
    projections: tuple[str, ...]
    #: This says whether the gate is the second projection, or the second half.
    up_first: bool
    #: This is an attribute, or a key of ``ACTIVATIONS`` where the code calls torch's function itself.
    activation: str
    activation_is_attribute: bool
    #: Each of these layers takes the result of the one before.
    after: tuple[Step, ...]
    #: This many projections are called before an activation that is an attribute.
    activation_turn: int = 0

    def activation_of(self, module: object) -> Layer:
        return (
            getattr(module, self.activation) if self.activation_is_attribute else ACTIVATIONS[self.activation]
        )

    def layers_after(self, module: object) -> list[Layer]:
        return [getattr(module, step) if isinstance(step, str) else step for step in self.after]

    def gated(self, activation: Layer, first: Tensor, second: Tensor | None = None) -> Tensor:
        """Does what the host does between the projections and the layers after them."""
        if second is None:
            first, second = first.chunk(2, -1)
        return activation(second) * first if self.up_first else activation(first) * second


class _InPlaceOfDropout(TorchFunctionMode):
    """Runs a layer of the probe's where dropout would draw random numbers."""

    def __init__(self, stand_in: Callable[[Step, Tensor], Tensor]) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and kwargs["p"] and not kwargs["inplace"]:
            return self._stand_in(Dropout(kwargs["p"]), *args)
        return func(*args, **kwargs)


def callables_of(module: nn.Module) -> list[str]:
    functions = [
        name
        for name, value in vars(module).items()
        if (inspect.isroutine(value) or isinstance(value, functools.partial)) and not name.startswith("_")
    ]
    return [*vars(module)[MODULE_CHILDREN], *functions]


def recognise_structure(forward: Callable[..., Any], module: nn.Module, like: Tensor) -> Structure:
    """No layer of the module is called, so its weights may be sharded, quantised or offloaded."""
    values, calls = Values(like.device), list[tuple[Step, Tensor]]()
    x = values.rows(like.ndim, _WIDTH, SCALES)
    names = callables_of(module)
    factors = {name: values.normal(_WIDTH).sigmoid() + 0.5 for name in (*names, Dropout)}

    def stand_in(step: Step, t: Tensor) -> Tensor:
        calls.append((step, t))
        own_factors = factors[step if isinstance(step, str) else Dropout]
        # The layer is not linear, so that no scale can pass through it and cancel against another.
        return t * own_factors[: t.shape[-1]].to(t.dtype) + t.sin()

    def imitate(structure: Structure, x: Tensor) -> Tensor:
        halves = [layers[name](x) for name in structure.projections]
        activation = (layers if structure.activation_is_attribute else ACTIVATIONS)[structure.activation]
        result = structure.gated(activation, *halves)
        for step in structure.after:
            result = stand_in(step, result)
        return result

    def run(x: Tensor) -> Tensor:
        with _InPlaceOfDropout(stand_in):
            return isolated(forward, module, layers, x)

    layers = {name: functools.partial(stand_in, name) for name in names}
    exact = Observation(run, x)
    order = [(name, t.is_leaf and t.requires_grad) for name, t in calls]
    as_called = Observation(run, x.to(like.dtype))
    for structure in _candidates(order):
        formula = functools.partial(imitate, structure)
        if exact.is_matched_by(formula) and as_called.is_matched_by(formula, torch.equal):
            return structure
    raise Unrecognized("is no gated MLP that we know: it may clamp or scale its gate")


def _candidates(calls: list[tuple[Step, bool]]) -> Iterator[Structure]:
    projections = tuple(name for name, takes_input in calls if takes_input and isinstance(name, str))
    later = tuple(name for name, takes_input in calls if not takes_input)
    if len(projections) not in (1, 2):
        return
    turn = next((n for n, (_, takes_input) in enumerate(calls) if not takes_input), 0)
    for up_first in (False, True):
        if later and isinstance(later[0], str):
            yield Structure(projections, up_first, later[0], True, later[1:], turn)
        for activation in ACTIVATIONS:
            yield Structure(projections, up_first, activation, False, later)


def recognise_activation(activation: Layer, dtype: torch.dtype, device: torch.device) -> str:
    """Returns its key in ``ACTIVATIONS``. The two GELUs differ by 5e-4, which takes float64 to see."""
    x = Values(device).rows(2, _WIDTH, SCALES)
    hosts = [Observation(activation, x.to(each)) for each in (torch.float64, dtype)]
    for key, function in ACTIVATIONS.items():
        if all(host.is_matched_by(function) for host in hosts) and hosts[1].results[0].dtype == dtype:
            return key
    layer = activation.__self__ if inspect.ismethod(activation) else activation
    name = getattr(layer, "__name__", type(layer).__name__)
    raise Unrecognized(f"has an activation, {name}, that is neither SiLU nor GELU in {dtype}")

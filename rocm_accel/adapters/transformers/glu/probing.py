"""Finding out whether a module is a gated MLP, and what its parts are, by running it on stand-in layers.

Many share Llama's attribute names, and clamp, scale or sparsify on the way.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocm_accel.adapters.module_probing import Unrecognized, isolated_forward, without_surprises
from rocm_accel.ops.glu.reference import ACTIVATIONS
from rocm_accel.torch_internals import MODULE_CHILDREN

Layer = Callable[[Tensor], Tensor]
_WIDTH = 96
#: Of the columns. A clamp shows only on large values.
_SCALES = (0.3, 1.0, 3.0, 30.0, 1e3, 1e5)
_NOT_GATED = "is no gated MLP that we know: it may clamp or scale its gate"


class Structure(NamedTuple):
    """``after(activation(gate) * up)``, by the names of the module's attributes."""

    #: In the order of their calls. A single one gives both halves.
    projections: tuple[str, ...]
    #: Whether the gate is the second projection, or the second half.
    up_first: bool
    #: An attribute, or a key of ``ACTIVATIONS`` where the code calls torch's function itself.
    activation: str
    activation_is_attribute: bool
    #: The layers that follow, each of which takes the result of the one before.
    after: tuple[str, ...]

    def activation_of(self, module: object) -> Layer:
        return (
            getattr(module, self.activation) if self.activation_is_attribute else ACTIVATIONS[self.activation]
        )

    def gated(self, activation: Layer, first: Tensor, second: Tensor | None) -> Tensor:
        """What the host does between the projections and the layers after them."""
        if second is None:
            first, second = first.chunk(2, -1)
        return activation(second) * first if self.up_first else activation(first) * second


def callables_of(module: nn.Module) -> list[str]:
    functions = [
        name
        for name, value in vars(module).items()
        if (inspect.isroutine(value) or isinstance(value, functools.partial)) and not name.startswith("_")
    ]
    return [*vars(module)[MODULE_CHILDREN], *functions]


def probe_structure(forward: Callable[..., Any], module: nn.Module, rank: int) -> Structure:
    """No layer of the module is called, so its weights may be sharded, quantised or offloaded."""
    generator, calls = torch.Generator("cpu").manual_seed(0), []
    values = torch.randn((*[1] * rank, 2, 3, _WIDTH)[-rank:], generator=generator, dtype=torch.float32)
    x = (values * values.new_tensor(_SCALES).repeat(_WIDTH // len(_SCALES))).requires_grad_()

    def stand_in(name: str) -> Layer:
        factors = torch.rand(_WIDTH, generator=generator, dtype=torch.float32) + 0.5

        def layer(t: Tensor) -> Tensor:
            calls.append((name, t is x))
            # Not linear, so that no scale can pass through it and cancel against another.
            return t * factors[: t.shape[-1]].to(t.dtype) + t.sin()

        return layer

    layers = {name: stand_in(name) for name in callables_of(module)}

    def imitates(structure: Structure, x: Tensor) -> bool:
        first, second, *_ = *(layers[name](x) for name in structure.projections), None
        name = structure.activation
        ours = structure.gated(
            (layers if structure.activation_is_attribute else ACTIVATIONS)[name], first, second
        )
        for name in structure.after:
            ours = layers[name](ours)
        host = isolated_forward(forward, module, layers, x)
        if not (
            isinstance(host, Tensor) and host.requires_grad and host.dtype == ours.dtype and host.equal(ours)
        ):
            return False
        return torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (host, ours)))

    isolated_forward(forward, module, layers, x)
    for structure in list(_candidates(calls)):
        # A small factor shows only in fp32, and a cast to fp32 and back only in bf16.
        if imitates(structure, x) and imitates(structure, x.bfloat16()):
            return structure
    raise Unrecognized(_NOT_GATED)


def _candidates(calls: list[tuple[str, bool]]) -> Iterator[Structure]:
    projections = tuple(name for name, takes_input in calls if takes_input)
    later = tuple(name for name, takes_input in calls if not takes_input)
    if len(projections) not in (1, 2):
        return
    for up_first in (False, True):
        if later:
            yield Structure(projections, up_first, later[0], True, later[1:])
        for activation in ACTIVATIONS:
            yield Structure(projections, up_first, activation, False, later)


def probe_activation(activation: Layer, dtype: torch.dtype, device: torch.device) -> str:
    """Its key in ``ACTIVATIONS``, for inputs of this dtype and device."""
    name = getattr(activation, "__name__", type(activation).__name__)
    large = torch.logspace(1, 4, 16, dtype=torch.float32)
    x = torch.cat([torch.linspace(-6, 6, 96, dtype=torch.float32), large, -large]).to(device).requires_grad_()
    with without_surprises():
        # Copies, since an activation may work in place.
        result, out_dtype = activation(x.clone()), activation(x.to(dtype, copy=True)).dtype
        found = torch.stack([result, *torch.autograd.grad(result.sum(), x)])
    if out_dtype != dtype:
        raise Unrecognized(f"has an activation, {name}, that turns {dtype} into {out_dtype}")
    for key, function in ACTIVATIONS.items():
        expected = function(x)
        # The two forms of GELU differ by 5e-4.
        if torch.allclose(
            found, torch.stack([expected, *torch.autograd.grad(expected.sum(), x)]), 1e-5, 1e-5
        ):
            return key
    raise Unrecognized(f"has an activation, {name}, that is neither SiLU nor GELU")

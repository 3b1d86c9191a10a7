"""Routing the gated MLPs of a modeling module. Their own layers still run, with any adapters and hooks."""

from __future__ import annotations

import dis
import functools
import importlib
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocm_accel.adapters.base import code_of
from rocm_accel.adapters.class_router import ProbingRouter
from rocm_accel.adapters.forwards import framework_hooking
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.probing import gated_mlps
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.gated_mlps import Structure
from rocm_accel.adapters.probing.hooks import is_intercepted, is_intercepted_beside_zero_3
from rocm_accel.adapters.probing.probe import NotStock, Require
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES
from rocm_accel.adapters.transformers.hub_requests import keep_from_the_hub
from rocm_accel.adapters.transformers.low_memory import mlps
from rocm_accel.ops.glu.call import GluCall, GluForm
from rocm_accel.ops.glu.reference import reference_glu
from rocm_accel.ops.shared.rowwise import bind_rows
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import Runner
from rocm_accel.system import devices

_ACTIVATION = re.compile(r"(^|_)act(ivation)?($|_)|silu|gelu|swish", re.IGNORECASE)
_runner = Runner(HOST, "glu", GluCall, bind_rows)


class Behaviour(NamedTuple):
    structure: Structure
    form: GluForm
    #: The activation was probed in this dtype and on this device, which the projections should give.
    dtype: torch.dtype
    device: torch.device


class _MlpDefinition(Definition):
    _is_intercepted = staticmethod(is_intercepted_beside_zero_3)


class GluRouter(ProbingRouter[Behaviour]):
    op = "glu"
    usual_name = "MLP"

    @classmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
        code = code_of(module_class.forward)
        if code is None or not (code.co_argcount == 2 or cls.usual_name in module_class.__name__):
            return False
        # A batched product marks a layer of experts, which has its own row in the report.
        if "bmm" in code.co_names:
            return False
        return any(map(_ACTIVATION.search, code.co_names)) and any(
            step.argrepr == "*" or step.opname == "BINARY_MULTIPLY" for step in dis.get_instructions(code)
        )

    def run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        if isinstance(behaviour := self.probe.behaviour(module, x, x.ndim), str):
            self.decline(module, behaviour)
            return None
        if not router.settings().low_memory:
            return self._run(module, behaviour, x)
        structure = behaviour.structure
        projections = [getattr(module, name) for name in structure.projections]
        after = structure.layers_after(module)
        if (count := mlps.tile_count(module, [*projections, *after], x)) > 1:
            return mlps.run_in_tiles(functools.partial(self._run, module, behaviour), x, count)
        return self._run(module, behaviour, x, after)

    def _run(self, module: nn.Module, behaviour: Behaviour, x: Tensor, sparing: Sequence[Any] = ()) -> Tensor:
        """``sparing`` holds the layers after the activation, if they are not to keep its result."""
        structure = behaviour.structure
        first, second = _projected(module, structure, x)
        is_swapped = second is not None and structure.up_first
        fields = (second, first, behaviour.form) if is_swapped else (first, second, behaviour.form)
        if reason := why_intercepted((first, second)) or _why_unfit(first, second, behaviour):
            self.decline(module, f"cannot be routed: {reason}")
            result = None
        else:
            result = _runner.run(fields)
        if result is None:
            # The projections have run, and must not run again.
            result = structure.gated(_bare(structure.activation_of(module)), first, second)
        elif sparing and result.requires_grad:
            return mlps.run_without_keeping(sparing, result, functools.partial(_again, fields))
        # Without gradients, this frees them before the next layer allocates its result.
        del first, second, fields
        for layer in structure.layers_after(module):
            result = layer(result)
        return result

    def recognise(self, module: nn.Module, x: Tensor, usage: Any, require: Require) -> Behaviour:
        require(Definition(HOST_PACKAGES, self.original, module, gated_mlps.callables_of(module)))
        structure = gated_mlps.recognise_structure(self.original, module, x)
        # The layers are looked up and called each time, so they may be anybody's. The activation is skipped.
        called = [step for step in (*structure.projections, *structure.after) if isinstance(step, str)]
        skipped = structure.activation_of(module)
        try:
            require(_MlpDefinition(HOST_PACKAGES, self.original, module, called))
        except NotStock:
            if isinstance(skipped, nn.Module) and (framework := framework_hooking(skipped)):
                raise NotStock(f"is not fused, because {framework} hooks this layer") from None
            raise
        dtype = torch.get_autocast_dtype(x.device.type) if devices.is_autocasting(x.device) else x.dtype
        activation = gated_mlps.recognise_activation(_bare(skipped), dtype, x.device)
        is_halves = len(structure.projections) == 1
        return Behaviour(structure, GluForm(activation, is_halves and structure.up_first), dtype, x.device)


def patch_model(modeling: ModuleType, patches: Patches) -> None:
    keep_from_the_hub(GluRouter.patch(HOST, modeling, patches), patches)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    keep_from_the_hub(vars(importlib.import_module("transformers.activations")).values(), patches)


def _bare(activation: Any) -> Any:
    return activation.forward if isinstance(activation, nn.Module) else activation


def _projected(module: nn.Module, structure: Structure, x: Tensor) -> tuple[Tensor, Tensor | None]:
    results = []
    for name in structure.projections:
        results.append(getattr(module, name)(x))
        if len(results) == structure.activation_turn:
            gate = int(structure.up_first and len(results) == 2)
            results[gate] = _shown_to_zero_3(structure.activation_of(module), results[gate])
    return results[0], results[1] if len(results) == 2 else None


def _shown_to_zero_3(activation: Any, gate: Tensor) -> Tensor:
    """Every rank must call the same modules in the same order, in both passes, even if only some fuse."""
    if not isinstance(activation, nn.Module) or not is_intercepted(activation):
        return gate
    if is_intercepted_beside_zero_3(activation):
        return gate
    vars(activation)["forward"] = lambda x: x
    try:
        return activation(gate)
    finally:
        del vars(activation)["forward"]


def _again(fields: tuple[Any, ...]) -> Tensor:
    """The settings may have changed since the forward pass, and now leave the call to the host."""
    with torch.no_grad():
        return reference_glu(GluCall(*fields)) if (result := _runner.run(fields)) is None else result


def _why_unfit(first: Tensor, second: Tensor | None, behaviour: Behaviour) -> str | None:
    if first.dtype is not behaviour.dtype or first.device != behaviour.device:
        return "its projection changes the dtype or the device"
    if second is None:
        return "its projection has no two equal halves" if first.shape[-1] % 2 else None
    if second.shape != first.shape or second.dtype is not first.dtype or second.device != behaviour.device:
        return "its projections differ in shape, dtype or device"
    return None

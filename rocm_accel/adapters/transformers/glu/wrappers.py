"""Routing the gated MLPs of a modeling module. Their own layers still run, with any adapters and hooks."""

from __future__ import annotations

import dis
import importlib
import re
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocm_accel.adapters.base import code_of
from rocm_accel.adapters.class_router import ClassRouter
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.probing import gated_mlps
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.gated_mlps import Structure
from rocm_accel.adapters.probing.probe import NotStock, Require
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES
from rocm_accel.adapters.transformers.head import framework_hooking
from rocm_accel.adapters.transformers.hub_requests import keep_from_the_hub
from rocm_accel.ops.glu.call import GluCall, GluForm
from rocm_accel.ops.shared.rowwise import bind_rows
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


class GluRouter(ClassRouter[Behaviour]):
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
        structure = behaviour.structure
        first, second = getattr(module, structure.projections[0])(x), None
        if len(structure.projections) == 2:
            second = getattr(module, structure.projections[1])(x)
        if reason := why_intercepted((first, second)) or _why_unfit(first, second, behaviour):
            self.decline(module, f"cannot be routed: {reason}")
            result = None
        elif second is not None and structure.up_first:
            result = _runner.run((second, first, behaviour.form))
        else:
            result = _runner.run((first, second, behaviour.form))
        if result is None:
            # The projections have run, and must not run again.
            result = structure.gated(structure.activation_of(module), first, second)
        # Without gradients, this frees them before the next layer allocates its result.
        del first, second
        for name in structure.after:
            result = getattr(module, name)(result)
        return result

    def recognise(self, module: nn.Module, x: Tensor, usage: Any, require: Require) -> Behaviour:
        require(Definition(HOST_PACKAGES, self.original, module, gated_mlps.callables_of(module)))
        structure = gated_mlps.recognise_structure(self.original, module, x)
        # The layers are looked up and called each time, so they may be anybody's. The activation is skipped.
        called, skipped = (*structure.projections, *structure.after), structure.activation_of(module)
        try:
            require(Definition(HOST_PACKAGES, self.original, module, called))
        except NotStock:
            if isinstance(skipped, nn.Module) and (framework := framework_hooking(skipped)):
                raise NotStock(f"is not fused, because {framework} hooks this layer") from None
            raise
        dtype = torch.get_autocast_dtype(x.device.type) if devices.is_autocasting(x.device) else x.dtype
        activation = gated_mlps.recognise_activation(skipped, dtype, x.device)
        is_halves = len(structure.projections) == 1
        return Behaviour(structure, GluForm(activation, is_halves and structure.up_first), dtype, x.device)


def patch_model(modeling: ModuleType, patches: Patches) -> None:
    keep_from_the_hub(GluRouter.patch(HOST, modeling, patches), patches)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    keep_from_the_hub(vars(importlib.import_module("transformers.activations")).values(), patches)


def _why_unfit(first: Tensor, second: Tensor | None, behaviour: Behaviour) -> str | None:
    if first.dtype is not behaviour.dtype or first.device != behaviour.device:
        return "its projection changes the dtype or the device"
    if second is None:
        return "its projection has no two equal halves" if first.shape[-1] % 2 else None
    if second.shape != first.shape or second.dtype is not first.dtype or second.device != behaviour.device:
        return "its projections differ in shape, dtype or device"
    return None

"""Checking that a whole model is known code, since no other code may see a packed row, or be replayed."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.forwards import is_four_bit
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.hooks import CALL_PATH
from rocm_accel.adapters.probing.reflection import module_of, package_of
from rocm_accel.adapters.transformers import HOST_PACKAGES
from rocm_accel.adapters.transformers.functions import implementation_of

#: Modules keep their checkpoint functions under these names. torch's own function only runs a layer again.
CHECKPOINTS = ("_gradient_checkpointing_func", "checkpoint_fn")
#: With these hooks transformers and PEFT collect outputs, and let checkpointing work on frozen weights.
_HOST_HOOKS = ("output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad")
#: transformers looks in these tables for the functions that a configuration names.
_REGISTRIES = (
    ("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS", "_attn_implementation"),
    ("transformers.masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS", "_attn_implementation"),
    ("transformers.integrations.moe", "ALL_EXPERTS_FUNCTIONS", "_experts_implementation"),
)
_CHOOSER = "transformers.integrations.hub_kernels"
#: That module takes a hybrid's kernels from these packages. Those functions only launch kernels.
_KERNEL_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


def is_hosts_hook(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__name__", "") in _HOST_HOOKS and owner_of(hook) in ("transformers", "peft")


def is_sharded(weight: Tensor) -> bool:
    return type(weight).__name__ == "DTensor" and module_of(type(weight)).startswith("torch.")


class ModelDefinition(Definition):
    """Layers may hold state here, since all of them still run. Hooks are looked for on every call."""

    #: Only functions from these modules are read in full. The rest is shared by all models, and is trusted.
    followed: tuple[str, ...] = ("transformers.models.", "transformers.activations", "peft.tuners.lora.layer")

    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__((*HOST_PACKAGES, "peft", "bitsandbytes"), forward, model, ignore=CHECKPOINTS)
        for module in model.modules():
            if module is not model:
                self._add_child(module)
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if not (type(tensor) in (Tensor, nn.Parameter) or is_sharded(tensor) or is_four_bit(module)):
                    self._note_obstacle(f"{type(module).__name__} holds a {type(tensor).__name__}")
            for file, registry, option in _REGISTRIES:
                functions = getattr(sys.modules.get(file), registry, {})
                for name in self._entries(getattr(vars(module).get("config"), option, None)):
                    self._add_value(self._add_item(functions, name), ())

    def _entries(self, named: str | None) -> list[str]:
        return [named] if named else []

    def _add_value(self, value: Any, names: Collection[str]) -> None:
        """A package's kernel is known only in the closure where transformers keeps its own choice."""
        is_shared = type(value) is FunctionType and value.__globals__.get("__name__") == _CHOOSER
        if is_shared and (cell := implementation_of(value)):
            chosen = self._add_attribute(cell, "cell_contents")
            self._add_inside(x.cell_contents for x in value.__closure__ if x is not cell)
            if not _is_kernel(chosen):
                self._add_inside([chosen])
        else:
            super()._add_value(value, names)

    def _add_child(self, module: nn.Module, method: Callable[..., Any] | None = None) -> None:
        if not self._is_new("child", id(module), method):
            return
        self._add_attributes(kind := type(module), (*CALL_PATH, "forward"))
        if not is_four_bit(module):
            self._add_module(module, method or kind.forward)

    def _is_followed(self, function: FunctionType) -> bool:
        return str(function.__globals__.get("__name__")).startswith(self.followed)


def _is_kernel(function: Any) -> bool:
    """fla's functions may lie beneath torch's decorators, but beneath nobody else's."""
    inner = inspect.unwrap(function, stop=lambda outer: package_of(outer) != "torch")
    return package_of(inner) in _KERNEL_PACKAGES

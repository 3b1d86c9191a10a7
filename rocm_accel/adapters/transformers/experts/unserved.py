"""Experts that never reach our entries in the registry. They are only counted, so the report names them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import torch

from rocm_accel.adapters.guards import count_trace
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers import HOST
from rocm_accel.routing import router

OP = "experts"
_REMEDY = "call model.set_experts_implementation('grouped_mm')"
#: A name is enough here, since a wrong guess costs a line in the report and changes no result.
_EXPERT_LAYER = re.compile(r"((?<!Shared)Experts|Mo[eE](Block|Layer)?|SparseMLP)$")


def decline(module: object, args: tuple[Any, ...], cause: str, remedy: str = "") -> None:
    text = f"{type(module).__name__}: {cause}"
    if torch.compiler.is_compiling():
        count_trace(HOST, OP, text)
    elif args and isinstance(args[0], torch.Tensor) and (unrouted := router.why_unrouted(args[0].device)):
        router.leave(HOST, OP, unrouted)
    else:
        router.decline(HOST, OP, text, remedy)


def count_other_functions(registry: Any, served: Collection[str], patches: Patches) -> None:
    """Such as "eager", a user's own, or those for fp8 weights, which have a registry of their own."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        def get_interface(self: Any, experts_implementation: str, default: Any) -> Callable[..., Any]:
            function = original(self, experts_implementation, default)
            if self is not registry:
                return _counted(function, "it has a registry of its own", patches)
            if experts_implementation in served:
                return function
            cause = f"its experts_implementation is '{experts_implementation}'"
            return _counted(function, cause, patches, _REMEDY if "grouped_mm" in served else "")

        return get_interface

    patches.wrap(Slot(type(registry), "get_interface"), replace)


def count_unregistered(module: ModuleType, has_registry: bool, patches: Patches) -> None:
    """The expert layers of a model whose code does not use the registry."""
    if "use_experts_implementation" in vars(module):
        return
    cause = "its code does not use the registry of expert functions"
    if not has_registry:
        cause = "this transformers has no registry of expert functions, which version 5 added"
    for name, value in list(vars(module).items()):
        is_layer = _EXPERT_LAYER.search(name) and getattr(value, "__module__", None) == module.__name__
        if is_layer and "forward" in vars(value) and not _is_counted(value.forward):
            patches.wrap(Slot(value, "forward"), lambda forward: _counted(forward, cause, patches))


def _is_counted(function: Any) -> bool:
    """Also beneath another op's wrapper."""
    if getattr(function, "__globals__", None) is globals():
        return True
    return hasattr(function, "__wrapped__") and _is_counted(function.__wrapped__)


def _counted(
    function: Callable[..., Any], cause: str, patches: Patches, remedy: str = ""
) -> Callable[..., Any]:
    def counted(module: object, *args: Any, **kwargs: Any) -> Any:
        if patches.active:
            decline(module, args, cause, remedy)
        return function(module, *args, **kwargs)

    return counted

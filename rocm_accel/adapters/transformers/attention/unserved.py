"""Attention that never reaches our entries in the registry. It is only counted, so the report names it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from rocm_accel.adapters.base import code_of, owner_of
from rocm_accel.adapters.guards import count_trace
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.attention.loading import NAME, SINK_MODELS
from rocm_accel.routing import router

SOFT_CAP = "no back end has a soft cap on the attention scores, which the option 'softcap' asks for"
SWITCH = f'model.set_attn_implementation("{NAME}") routes it'
#: Names are enough here, since a wrong guess costs a line in the report and changes no result.
_ATTENDING = {
    *("softmax", "Softmax", "scaled_dot_product_attention", "_flash_attention_forward"),
    *("XSoftmax", "MultiheadAttention", "multi_head_attention_forward", "MODERNBERT_ATTENTION_FUNCTION"),
}
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


def leave(module: object, cause: str, remedy: str = "") -> None:
    text = f"{type(module).__name__}: {cause}"
    if torch.compiler.is_compiling():
        count_trace(HOST, "attention", text)
    else:
        router.leave(HOST, "attention", text, remedy)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    slot = Slot(getattr(modeling_utils, _REGISTRY)._global_mapping, "flex_attention")
    if owner_of(slot.get()) == HOST:
        _count(slot, patches, "it uses flex attention", SWITCH)


def patch_model(modeling: ModuleType, patches: Patches, is_served: Callable[[object], bool]) -> None:
    """``is_served`` tells the implementations that reach us past the registry."""
    classes = [
        value
        for value in vars(modeling).values()
        if isinstance(value, type) and value.__module__ == modeling.__name__
    ]
    for eager in [
        Slot(modeling, name) for name in vars(modeling) if name.endswith("eager_attention_forward")
    ]:
        if owner_of(eager.get()) != HOST or modeling.__name__.split(".")[-2] in SINK_MODELS:
            continue
        if any(getattr(value, "_supports_sdpa", False) for value in classes):
            _count(eager, patches, "it uses eager attention", SWITCH)
        else:
            _count(eager, patches, "this model has no SDPA attention, which is the one that we route")
    for value in filter(_attends_by_itself, classes):
        cause = "its code does not use the registry of attention functions"
        is_flash = "_flash_attention_forward" in getattr(code_of(vars(value)["forward"]), "co_names", ())
        _count(Slot(value, "forward"), patches, cause, unless=is_served if is_flash else None)


def _attends_by_itself(module_class: type) -> bool:
    if not any(word in module_class.__name__ for word in ("Attention", "Attn", "MHA")):
        return False
    names = {
        name for code in filter(None, map(code_of, vars(module_class).values())) for name in code.co_names
    }
    has_forward = inspect.isfunction(vars(module_class).get("forward"))
    return has_forward and bool(names & _ATTENDING) and _REGISTRY not in names


def _count(
    slot: Slot, patches: Patches, cause: str, remedy: str = "", unless: Callable[[object], bool] | None = None
) -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            module: Any = args[0] if args else kwargs.get("module")
            if patches.active and not (unless and unless(_implementation_of(module))):
                if kwargs.get("softcap") is None:
                    leave(module, cause, remedy)
                else:
                    leave(module, SOFT_CAP)
            return original(*args, **kwargs)

        return counted

    patches.wrap(slot, wrap)


def _implementation_of(module: object) -> object:
    return getattr(getattr(module, "config", None), "_attn_implementation", None)

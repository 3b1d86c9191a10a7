"""Code that never reaches an op of ours. It is only counted, so that the report names it.

Names are enough to find it, since a wrong guess costs a line in the report and changes no result.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Collection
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
_ROPE = re.compile(r"apply\w*_(rotary|rope)")
_EXPERT_LAYER = re.compile(r"((?<!Shared)Experts|Mo[eE](Block|Layer)?|SparseMLP)$")
_ATTENTION_LAYER = re.compile("Attention|Attn|MHA")
_ATTENDING = {
    *("softmax", "Softmax", "scaled_dot_product_attention", "_flash_attention_forward"),
    *("XSoftmax", "MultiheadAttention", "multi_head_attention_forward", "MODERNBERT_ATTENTION_FUNCTION"),
}
#: Counts a call, given its positional and its keyword arguments.
Count = Callable[[tuple[Any, ...], dict[str, Any]], object]


def leave(op: str, text: str, remedy: str = "", count: Callable[..., object] = router.leave) -> None:
    """Counts a call, or a trace of it."""
    if torch.compiler.is_compiling():
        count_trace(HOST, op, text)
    else:
        count(HOST, op, text, remedy)


def decline_experts(cause: str, remedy: str, args: tuple[Any, ...], kwargs: object = None) -> None:
    """For a call whose arguments begin with the module."""
    x = args[1] if len(args) > 1 and not torch.compiler.is_compiling() else None
    if isinstance(x, torch.Tensor) and (unrouted := router.why_unrouted(x.device)):
        router.leave(HOST, "experts", unrouted)
    else:
        leave("experts", f"{type(args[0]).__name__}: {cause}", remedy, router.leave_or_raise)


def count_rope(modeling: ModuleType, patches: Patches) -> None:
    """Runs after the functions that we route have been replaced."""
    for holder in (modeling, *_classes_of(modeling)):
        for name, value in list(vars(holder).items()):
            slot = _StaticSlot(holder, name) if isinstance(value, staticmethod) else Slot(holder, name)
            # A module's private function is the helper of a public one, which is counted already.
            is_rope = _ROPE.search(name) and not (holder is modeling and name.startswith("_"))
            if is_rope and inspect.isfunction(slot.get()) and owner_of(slot.get()) == HOST:
                _count(slot, patches, functools.partial(_leave_rope, slot.describe()))


def _leave_rope(name: str, args: object, kwargs: object) -> None:
    leave("rope", f"{name} is not a function of tensors, cos and sin, which is the form that we route")


def count_flex_attention(registry: Any, patches: Patches) -> None:
    if owner_of((slot := Slot(registry._global_mapping, "flex_attention")).get()) == HOST:
        _count_attention(slot, patches, "it uses flex attention", SWITCH)


def count_attention(modeling: ModuleType, patches: Patches, is_served: Callable[[object], bool]) -> None:
    """``is_served`` tells the implementations that reach us past the registry."""
    classes = _classes_of(modeling)
    for slot in [Slot(modeling, name) for name in vars(modeling) if name.endswith("eager_attention_forward")]:
        if owner_of(slot.get()) != HOST or modeling.__name__.split(".")[-2] in SINK_MODELS:
            continue
        if any(getattr(value, "_supports_sdpa", False) for value in classes):
            _count_attention(slot, patches, "it uses eager attention", SWITCH)
        else:
            _count_attention(
                slot, patches, "this model has no SDPA attention, which is the one that we route"
            )
    for layer in _layers(classes, _ATTENTION_LAYER):
        names = {name for code in map(code_of, vars(layer).values()) if code for name in code.co_names}
        if names & _ATTENDING and "ALL_ATTENTION_FUNCTIONS" not in names:
            is_flash = "_flash_attention_forward" in getattr(code_of(layer.forward), "co_names", ())
            cause = "its code does not use the registry of attention functions"
            _count_attention(Slot(layer, "forward"), patches, cause, unless=is_served if is_flash else None)


def _count_attention(
    slot: Slot, patches: Patches, cause: str, remedy: str = "", unless: Callable[[object], bool] | None = None
) -> None:
    def count(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        module: Any = args[0] if args else kwargs.get("module")
        if not (unless and unless(getattr(getattr(module, "config", None), "_attn_implementation", None))):
            text, advice = (cause, remedy) if kwargs.get("softcap") is None else (SOFT_CAP, "")
            leave("attention", f"{type(module).__name__}: {text}", advice)

    _count(slot, patches, count)


def count_expert_functions(registry: Any, served: Collection[str], patches: Patches) -> None:
    """Such as "eager", a user's own, or those for fp8 weights, which have a registry of their own."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        def get_interface(self: Any, experts_implementation: str, default: Any) -> Callable[..., Any]:
            function = original(self, experts_implementation, default)
            if self is not registry:
                cause, remedy = "it has a registry of its own", ""
            elif experts_implementation in served:
                return function
            else:
                cause = f"its experts_implementation is '{experts_implementation}'"
                remedy = "call model.set_experts_implementation('grouped_mm')" * ("grouped_mm" in served)
            return _counted(function, patches, functools.partial(decline_experts, cause, remedy))

        return get_interface

    patches.wrap(Slot(type(registry), "get_interface"), replace)


def count_expert_layers(modeling: ModuleType, has_registry: bool, patches: Patches) -> None:
    if "use_experts_implementation" in vars(modeling):
        return
    cause = "its code does not use the registry of expert functions"
    if not has_registry:
        cause = "this transformers has no registry of expert functions, which version 5 added"
    for layer in _layers(_classes_of(modeling), _EXPERT_LAYER):
        if not patches.has_wrapped(slot := Slot(layer, "forward")):
            _count(slot, patches, functools.partial(decline_experts, cause, ""))


def _classes_of(modeling: ModuleType) -> list[type]:
    return [x for x in vars(modeling).values() if isinstance(x, type) and x.__module__ == modeling.__name__]


def _layers(classes: list[type], name: re.Pattern[str]) -> list[Any]:
    return [x for x in classes if name.search(x.__name__) and inspect.isfunction(vars(x).get("forward"))]


def _count(slot: Slot, patches: Patches, count: Count) -> None:
    patches.wrap(slot, lambda function: _counted(function, patches, count))


def _counted(function: Callable[..., Any], patches: Patches, count: Count) -> Callable[..., Any]:
    def counted(*args: Any, **kwargs: Any) -> Any:
        if patches.active:
            count(args, kwargs)
        return function(*args, **kwargs)

    return counted


class _StaticSlot(Slot):
    def set(self, value: Any) -> None:
        super().set(staticmethod(value))

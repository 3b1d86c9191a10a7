"""Counting the calls of code that never reaches an op of ours, so that the report names it.

Such code is found by its name or was chosen by the user. It is the host's by design, so ``strict`` does not
raise for it, and a wrong guess costs only a line in the report.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
import transformers

from rocm_accel.adapters.base import classes_of, code_of, names_used_by, owner_of
from rocm_accel.adapters.guards import count_trace, count_while_tracing
from rocm_accel.adapters.patching import Method, Patches, Slot
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.attention.loading import EAGER_MODELS, NAME, stands_in
from rocm_accel.registry import RECURRENCE
from rocm_accel.routing import router

SWITCH = f'model.set_attn_implementation("{NAME}") routes it'
TO_FLASH = 'attn_implementation="flash_attention_2" routes it with the cap, and needs no package'
_OWN_ATTENTION = "it computes attention itself, and does not use the registry of attention functions"
_OWN_EXPERTS = (
    "transformers 4 has no registry of expert functions, through which we route them"
    if transformers.__version__.startswith("4.")
    else "it runs its experts itself, and does not use the registry of expert functions"
)
_OWN_CONVOLUTION = "it does not call transformers' causal_conv1d_fn, which we route from transformers 5.17 on"
_CONVOLVING_LAYER = r"(Mixer|MambaLayer|GatedDeltaNet|ShortConv|RecurrentBlock)\.forward$"
_ATTENTION_LAYER = r"(Attention|Attn|MHA)\w*\.forward$"
_EXPERT_LAYER = r"((?<!Shared)Experts|Mo[eE](Block|Layer)?|SparseMLP)\.forward$"
_ATTENDING = {
    *("softmax", "Softmax", "scaled_dot_product_attention", "_flash_attention_forward"),
    *("XSoftmax", "MultiheadAttention", "multi_head_attention_forward", "MODERNBERT_ATTENTION_FUNCTION"),
}
#: A cause is a text, or a function from a call's layer and options to a text and a remedy.
Cause = str | Callable[[Any, dict[str, Any]], tuple[str, str]]


def leave(op: str, text: str, remedy: str = "") -> None:
    """Count a call that is the host's by design, or a trace of it."""
    if not torch.compiler.is_compiling():
        router.leave(HOST, op, text, remedy)
    elif op == RECURRENCE:
        # The compiler is not the cause, and the remedy holds under it too.
        count_while_tracing(HOST, op, text, remedy)
    else:
        count_trace(HOST, op, text)


def count_only(op: str, cause: Cause, patches: Patches, function: Method, name: str = "") -> Method:
    """Wrap a function so that each call is counted, under ``name`` or else the class of its layer."""

    def counted(*args: Any, **kwargs: Any) -> Any:
        if patches.active:
            layer = args[0] if args else kwargs.get("module")
            text, remedy = (cause, "") if isinstance(cause, str) else cause(layer, kwargs)
            if text:
                leave(op, f"{name or type(layer).__name__}: {text}", remedy)
        return function(*args, **kwargs)

    return counted


def why_not_sdpa(implementation: str, layer: Any, options: dict[str, Any]) -> tuple[str, str]:
    """Advise a switch only where the model would make it, and lose nothing by it."""
    text = f"it runs {implementation} attention"
    needs_more = options.get("output_attentions") or options.get("position_bias") is not None
    if needs_more or torch.compiler.is_compiling():
        return text, ""
    if options.get("softcap") is not None and not _is_eager_model(layer):
        return f"{text} with a soft cap", TO_FLASH
    config_class: Any = type(getattr(layer, "config", None))
    if _can_switch(type(layer).__module__, config_class):
        return text, SWITCH
    return f"{text}, and transformers cannot switch it to SDPA, which is what we route", ""


def _is_eager_model(layer: Any) -> bool:
    """Before transformers refused to, it gave these models to SDPA, which drops their soft cap."""
    modeling = sys.modules.get(type(layer).__module__) or ModuleType("")
    is_listed = getattr(getattr(layer, "config", None), "model_type", None) in EAGER_MODELS
    return is_listed and not any(vars(x).get("_supports_sdpa") for x in classes_of(modeling))


@functools.cache
def _can_switch(path: str, config_class: type) -> bool:
    """One file may hold models that differ in this, such as a vision tower and a decoder."""
    modeling = sys.modules.get(path) or ModuleType(path)
    models = [x for x in classes_of(modeling) if hasattr(x, "_can_set_attn_implementation")]
    owners = [model for model in models if model.config_class is config_class] or models
    can_switch = {model._supports_sdpa and model._can_set_attn_implementation() for model in owners}
    return can_switch == {True} or getattr(config_class, "model_type", None) in EAGER_MODELS


def _why_own_flash(layer: Any, options: dict[str, Any]) -> tuple[str, str]:
    """A layer that calls transformers' flash code is served past the registry, and counted there."""
    if stands_in(getattr(getattr(layer, "config", None), "_attn_implementation", None)):
        return "", ""
    return _OWN_ATTENTION, ""


def _calls_flash(layer: Any) -> bool:
    return "_flash_attention_forward" in names_used_by(layer.forward) and _attends_by_itself(layer)


def _attends_by_itself(layer: Any) -> bool:
    names = {name for code in map(code_of, vars(layer).values()) if code for name in code.co_names}
    return bool(names & _ATTENDING) and "ALL_ATTENTION_FUNCTIONS" not in names


def _convolves_by_itself(layer: Any) -> bool:
    return "Conv1d" in names_used_by(vars(layer).get("__init__"))


def _has_own_experts(layer: Any) -> bool:
    return not hasattr(sys.modules.get(layer.__module__), "use_experts_implementation")


class _Pattern(NamedTuple):
    op: str
    #: This is searched for in ``function`` and in ``Class.method``.
    name: str
    cause: Cause
    #: This gets the module or class that holds the function.
    applies: Callable[[Any], bool] = lambda holder: True
    #: Whether the function's first argument is a layer.
    has_layer: bool = True


#: The first that matches a function counts it.
_PATTERNS = (
    # A module's private function is the helper of a public one, which is counted already.
    _Pattern(
        "rope",
        r"^(?!_)(\w+\.)?\w*apply\w*_(rotary|rope)",
        "we route only RoPE that is a plain function of tensors, cos and sin",
        has_layer=False,
    ),
    _Pattern("attention", r"^\w*eager_attention_forward$", functools.partial(why_not_sdpa, "eager")),
    _Pattern("attention", _ATTENTION_LAYER, _why_own_flash, _calls_flash),
    _Pattern("attention", _ATTENTION_LAYER, _OWN_ATTENTION, _attends_by_itself),
    _Pattern("conv", _CONVOLVING_LAYER, _OWN_CONVOLUTION, _convolves_by_itself),
    _Pattern("experts", _EXPERT_LAYER, _OWN_EXPERTS, _has_own_experts),
)


def count_in(modeling: ModuleType, op: str, patches: Patches) -> None:
    """Count what matches the op's patterns. Call it after replacing the functions that the op routes."""
    patterns = [pattern for pattern in _PATTERNS if pattern.op == op]
    for (name, slot), pattern in itertools.product(_functions_of(modeling), patterns):
        if not re.search(pattern.name, name) or (pattern.has_layer and isinstance(slot, _StaticSlot)):
            continue
        if pattern.applies(slot.owner) and not patches.has_wrapped(slot):
            label = "" if pattern.has_layer else slot.describe()
            patches.wrap(slot, functools.partial(count_only, op, pattern.cause, patches, name=label))


def _functions_of(modeling: ModuleType) -> Iterator[tuple[str, Slot]]:
    """Yield the functions that its own package defines, and the methods of its classes."""
    package = modeling.__name__.partition(".")[0]
    for holder in (modeling, *classes_of(modeling)):
        for name, value in list(vars(holder).items()):
            is_static = isinstance(value, staticmethod)
            if inspect.isfunction(function := value.__func__ if is_static else value):
                if holder is not modeling:
                    yield f"{holder.__name__}.{name}", (_StaticSlot if is_static else Slot)(holder, name)
                elif owner_of(function) == package:
                    yield name, Slot(holder, name)


class _StaticSlot(Slot):
    def set(self, value: Any) -> None:
        super().set(staticmethod(value))

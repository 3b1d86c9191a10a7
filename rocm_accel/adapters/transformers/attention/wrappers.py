"""Routing attention: the ``sdpa`` entry of both registries, and eager attention in models without SDPA."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from rocm_accel.adapters.base import Unsupported, foreign_note, owner_of, require_parameters
from rocm_accel.adapters.guards import count_trace
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.probing.traced import TracedWatch
from rocm_accel.adapters.transformers import HOST, unserved
from rocm_accel.adapters.transformers.attention import (
    compiled,
    flash,
    mask_builder,
    repeated,
    translation,
)
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.loading import (
    EAGER_MODELS,
    host_choice_note,
    is_eager_by_default,
)
from rocm_accel.adapters.transformers.attention.mask_rules import MaskReader, TracedMaskReader
from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.routing.router import Route
from rocm_accel.running import as_stock
from rocm_accel.system import devices

_PARAMETERS = ("module", "query", "key", "value", "attention_mask")
#: Their hooks on an attention layer do not read its weights.
_FRAMEWORKS = (HOST, "torch", "peft", "accelerate", "deepspeed")
_HOOKED = "a hook may read the attention weights, which only eager attention gives"
_EAGER_BY_CHOICE = "the model asked for eager attention, or was loaded before enable()"


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    masking_utils = importlib.import_module("transformers.masking_utils")
    flash.patch(modeling_utils, masking_utils, patches)
    flex = Slot(modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping, "flex_attention")
    if owner_of(flex.get()) == HOST:
        cause = functools.partial(unserved.why_not_sdpa, "flex")
        patches.wrap(flex, functools.partial(unserved.count_only, "attention", cause, patches))
    attention = _entry(modeling_utils, "ALL_ATTENTION_FUNCTIONS", "sdpa")
    masks = {name: _entry(masking_utils, "ALL_MASK_ATTENTION_FUNCTIONS", name) for name in ("sdpa", "eager")}
    # Going around someone's sequence-parallel attention, say, would be silently wrong.
    for slot in (attention, *masks.values()):
        if owner_of(slot.get()) != HOST:
            patches.note(foreign_note(slot.describe(), slot.get()))
            return
    require_parameters(attention.get(), "the sdpa attention function", *_PARAMETERS)
    for name, slot in masks.items():
        require_parameters(slot.get(), f"the {name} mask function", "batch_size")

    leak_check.patch_masks(masking_utils, patches)
    # The order matters: the first knows the host's factories by their code, and the second replaces them.
    readers = MaskReader(masking_utils), TracedMaskReader(masking_utils, patches, compiled.is_tracing)
    patches.wrap(attention, lambda original: _routed_attention(original, patches, eager=False))
    patches.wrap(masks["sdpa"], lambda original: _described_mask(original, patches, readers, eager=False))
    patches.wrap(masks["eager"], lambda original: _described_mask(original, patches, readers, eager=True))


def patch_model(module: ModuleType, patches: Patches) -> None:
    if module.__name__.split(".")[-2] in EAGER_MODELS:
        if owner_of((slot := Slot(module, "eager_attention_forward")).get()) != HOST:
            patches.note(foreign_note(slot.describe(), slot.get()))
        else:
            require_parameters(slot.get(), slot.describe(), *_PARAMETERS)
            patches.wrap(slot, lambda original: _routed_attention(original, patches, eager=True))
    unserved.count_in(module, "attention", patches)


def _entry(module: ModuleType, registry_name: str, name: str) -> Slot:
    """Return the slot that a look-up finds. Item assignment on the registry wins over ``register``."""
    registry = getattr(module, registry_name, None)
    for layer in ("_local_mapping", "_global_mapping"):
        if name in getattr(registry, layer, ()):
            return Slot(getattr(registry, layer), name)
    raise Unsupported(f"{registry_name} has no {name!r} entry")


def _routed_attention(original: Callable[..., Any], patches: Patches, eager: bool) -> Callable[..., Any]:
    watched = TracedWatch(original)

    def routed_attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Every layer comes through here, so a call like an earlier one has to cost next to nothing.
        if patches.active:
            tensors, out = (query, key, value, attention_mask), None
            if not (eager or args or is_dynamo_compiling()) and type(query) is Tensor:
                may_be_hosts = repeated.hosts_calls and type(attention_mask) is not LazyMask
                if may_be_hosts and repeated.count_if_hosts(module, *tensors, kwargs):
                    return as_stock.run(original, module, *tensors, **kwargs)
                out = repeated.run(watched, module, *tensors, kwargs)
            if type(out) is Route:
                out = None
            elif type(out) is not Tensor:
                out = _route(watched, module, *tensors, args, kwargs, eager, out)
            if out is not None:
                return out, None
            if isinstance(attention_mask, LazyMask) and not torch.compiler.is_compiling():
                attention_mask = attention_mask.materialize()
            return as_stock.run(original, module, query, key, value, attention_mask, *args, **kwargs)
        return original(module, query, key, value, attention_mask, *args, **kwargs)

    return routed_attention


def _route(
    watched: TracedWatch,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    args: Any,
    options: Any,
    eager: bool,
    learn: Any,
) -> Tensor | None:
    is_by_choice = eager and not is_eager_by_default(getattr(module, "config", None))
    is_hooked = eager and _has_foreign_hook(module)
    if torch.compiler.is_compiling():
        if args or is_by_choice or is_hooked or not compiled.is_tracing():
            count_trace(HOST, "attention", _EAGER_BY_CHOICE if is_by_choice else _HOOKED if is_hooked else "")
        elif watched.is_stock():
            return compiled.run(module, query, key, value, mask, options, eager)
        else:
            count_trace(HOST, "attention", "the attention function is not the stock one")
    elif is_by_choice:
        unserved.leave("attention", f"{type(module).__name__}: {_EAGER_BY_CHOICE}", unserved.SWITCH)
    elif is_hooked:
        translation.decline(module, _HOOKED)
    elif args:
        translation.decline(module, "it passes attention's options by position, and not by name")
    else:
        if eager and not module.config.output_attentions:
            learn = repeated.run(watched, module, query, key, value, mask, options)
        if isinstance(learn, Tensor | Route):
            return learn if isinstance(learn, Tensor) else None
        out = translation.run(watched, module, query, key, value, mask, options, eager, learn)
        if not isinstance(out, Route):
            return out
        if learn and type(mask) is LazyMask:
            learn(out, None, None, False)
        elif not eager and type(query) is Tensor:
            repeated.learn_hosts(out, module, query, key, value, mask, options)
    return None


def _has_foreign_hook(module: Any) -> bool:
    for hook in (*module._forward_hooks.values(), *torch_module._global_forward_hooks.values()):
        if owner_of(hook) not in _FRAMEWORKS:
            return True
    return False


def _described_mask(
    original: Callable[..., Any],
    patches: Patches,
    readers: tuple[MaskReader, TracedMaskReader],
    eager: bool,
) -> Callable[..., Any]:
    watched = TracedWatch(original)

    def described_mask(*args: Any, **kwargs: Any) -> Any:
        if not patches.active or args:
            return original(*args, **kwargs)
        is_ours = not eager or is_eager_by_default(kwargs.get("config"))
        if not torch.compiler.is_compiling():
            # Some versions build an eager mask from a number on the CPU, which a graph cannot copy.
            if is_ours or devices.replay.is_prepared:
                return mask_builder.build(original, watched, readers[0], kwargs, eager)
            patches.note(host_choice_note("eager"))
        dense = original(**kwargs)
        if is_ours and compiled.is_tracing() and watched.is_stock():
            compiled.attach_description(dense, readers[1], kwargs, eager)
        return dense

    return described_mask

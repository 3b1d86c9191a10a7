"""Patching the forward of every model that takes an attention mask, and the cache that a pass fills."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.guards import count_trace
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.unpad import step
from rocm_accel.adapters.transformers.unpad.packed_batch import PaddingStays
from rocm_accel.adapters.transformers.unpad.packed_pass import (
    Forward,
    by_name,
    current_batch,
    current_pass,
    positional_names,
    setting,
    update_cache,
)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    def wrap(original: Forward) -> Forward:
        def update(self: Any, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (batch := current_batch.get()) is None:
                return original(self, key_states, value_states, *args, **kwargs)
            bound = functools.partial(original, self)
            return update_cache(batch, bound, key_states, value_states, *args, **kwargs)

        return update

    patches.wrap(Slot(Cache, "update"), wrap)


def patch_model(module: ModuleType, patches: Patches) -> None:
    for model_class in list(vars(module).values()):
        if not isinstance(model_class, type) or not issubclass(model_class, PreTrainedModel):
            continue
        # Classification heads inherit their forward from classes that all models share.
        owner = next(base for base in model_class.__mro__ if "forward" in vars(base))
        forward = vars(owner)["forward"]
        is_hosts = inspect.isfunction(forward) and owner_of(inspect.unwrap(forward)) == HOST
        if is_hosts and not _is_wrapped(forward, patches):
            patches.wrap(Slot(owner, "forward"), functools.partial(_unpadding, patches))


def _is_wrapped(forward: Any, patches: Patches) -> bool:
    def is_ours(function: Any) -> bool:
        return getattr(function, "unpads_for", None) is patches

    return is_ours(inspect.unwrap(forward, stop=is_ours))


def _unpadding(patches: Patches, original: Forward) -> Forward:
    names = positional_names(original)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not patches.active:
            return original(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            count_trace(HOST, step.OP, type(self).__name__)
            return original(self, *args, **kwargs)
        if (arguments := by_name(names, args, kwargs)) is None:
            with setting(current_pass, (None, None)):
                return original(self, *args, **kwargs)
        bound = functools.partial(original, self)
        if (enclosing := current_pass.get()) is not None:
            backbone, run_backbone = enclosing
            if run_backbone is None or self is not backbone:
                return original(self, *args, **kwargs)
            with setting(current_pass, (None, None)):
                return run_backbone(bound, arguments)

        try:
            batch = step.plan(self, original, arguments)
        except PaddingStays as reason:
            step.report_padding(self, *reason.args)
        else:
            return step.run(self, bound, arguments, batch)
        with setting(current_pass, (None, None)):
            return original(self, *args, **kwargs)

    forward.unpads_for = patches  # type: ignore[attr-defined]
    return forward

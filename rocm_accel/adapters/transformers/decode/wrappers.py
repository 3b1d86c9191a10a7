"""Getting between transformers' sampling loop and its calls of the model. The loop itself stays as it is."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from rocm_accel.adapters.base import foreign_note, owner_of
from rocm_accel.adapters.patching import Method, Patches, Slot
from rocm_accel.adapters.signature import positional_names
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.decode.steps import Steps
from rocm_accel.ops.decode import shelf
from rocm_accel.ops.decode.turns import turns
from rocm_accel.routing import router

_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


class _ModelInLoop:
    """Only transformers' own loop gets this in the place of the model, so the model itself never changes."""

    def __init__(self, model: Any, steps: Steps, patches: Patches) -> None:
        self._model, self._steps, self._patches = model, steps, patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        return self._steps.run(inputs, self._patches.active)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    mixin = importlib.import_module("transformers.generation.utils").GenerationMixin
    if owner_of((sample := Slot(mixin, "_sample")).get()) != HOST:
        patches.note(foreign_note(sample.describe(), sample.get()))
        return
    patches.wrap(sample, functools.partial(_replaying, patches))
    for name, what in _OTHER_LOOPS.items():
        patches.wrap(Slot(mixin, name), functools.partial(_counting, patches, what))
    patches.on_restore(shelf.clear)


def _replaying(patches: Patches, original: Method) -> Method:
    names = positional_names(original)

    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not patches.active or torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        steps = Steps(self, dict(zip(names, args, strict=False), **kwargs))
        with turns.generating():
            try:
                return original(_ModelInLoop(self, steps, patches), *args, **kwargs)
            finally:
                steps.finish()

    return sample


def _counting(patches: Patches, what: str, original: Method) -> Method:
    def loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not patches.active or torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        router.leave(HOST, "decode", router.why_unrouted(self.device) or f"{what} is not replayed")
        with turns.generating():
            return original(self, *args, **kwargs)

    return loop

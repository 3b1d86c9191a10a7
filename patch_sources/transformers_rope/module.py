"""Rotary embeddings on AITER's kernels, on AMD GPUs, turned on by `TRANSFORMERS_USE_AITER_ROPE=1`.

Each row keeps its own positions, and the result is differentiable. A function is run once on small random
tensors to find out which rotation it is. One that matches none, and any call that AITER cannot serve, stays
as it is.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from patch_sources import _router
from patch_sources._aiter_check import why_rope_is_unusable
from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers.rope.probing import Parameters
from rocm_accel.adapters.transformers.rope.translation import HOST, Translator, function_of
from rocm_accel.ops.rope.backends.aiter_hip import AiterRope
from rocm_accel.settings import read_switch

SWITCH = "TRANSFORMERS_USE_AITER_ROPE"
#: Modules and names. One that was another library's is looked at again by the next model.
_moved: set[tuple[str, str]] = set()


def register(model_class: Any) -> None:
    """If the switch is on, building a model moves the rotary functions of its modeling file to AITER."""
    if not read_switch(SWITCH):
        return
    if reason := why_rope_is_unusable():
        raise RuntimeError(f"{SWITCH} is on, but AITER cannot be used: {reason}")
    _router.use("rope", AiterRope())
    post_init = model_class.post_init

    @functools.wraps(post_init)
    def post_init_with_aiter(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name in {base.__module__ for base in type(self).__mro__}:
            if name.startswith(f"{HOST}.models."):
                _use_aiter_in(name)
        return post_init(self, *args, **kwargs)

    model_class.post_init = post_init_with_aiter


def _use_aiter_in(module_name: str) -> None:
    module, patches = sys.modules[module_name], Patches(frozenset({"rope"}))
    for name, value in list(vars(module).items()):
        function = None if name.startswith("_") or (module_name, name) in _moved else function_of(value)
        # Another library's replacement, such as Liger's, is left alone.
        if function is None or owner_of(function) != HOST or (parameters := Parameters.of(function)) is None:
            continue
        _moved.add((module_name, name))
        translator = Translator(function, parameters, patches)
        if value is function:
            patches.wrap(Slot(module, name), translator.wrap_function)
        else:
            patches.wrap(Slot(type(value), "forward"), translator.wrap_layer(value))

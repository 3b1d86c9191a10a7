"""Keeping a module routed when its instance holds a ``forward`` of its own, as accelerate leaves it.

accelerate binds the class's function to the instance for its hooks and for mixed precision. A function that
was bound before ``enable()`` lacks our replacements, and unwrapping a model strips them off.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import operator
import sys
import weakref
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from torch import nn

from rocm_accel.adapters.base import foreign_note, owner_of
from rocm_accel.adapters.patching import (
    Patches,
    Slot,
    is_in_force,
    is_replacement,
    replaced_like,
    without_replacements,
)
from rocm_accel.adapters.probing.reflection import contents_of
from rocm_accel.adapters.transformers import HOST

#: accelerate keeps the function that it has replaced under the last two.
_NAMES = ("forward", "_old_forward", "_original_forward")
_adopted: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def extract_model(*args: Any, **kwargs: Any) -> Any:
            model = original(*args, **kwargs)
            if patches.active and isinstance(model, nn.Module):
                _adopt(getattr(model, "_orig_mod", model))
            return model

        return extract_model

    for path in ("accelerate.accelerator", "accelerate.utils"):
        if (slot := Slot(sys.modules.get(path), "extract_model_from_parallel")).get():
            patches.wrap(slot, wrap)
    patches.on_restore(_release)


def patch_instances(entry: ModuleType, patches: Patches) -> None:
    """Adopt the modules that were built before ``enable()``."""
    for method in _live_methods():
        module: Any = method.__self__
        if not issubclass(type(module), nn.Module) or not is_replacement(type(module).forward):
            continue
        _adopt(module)
        # The loss notes a whole model's. A layer's may be a Hub kernel, or Liger's.
        is_layers = vars(module).get("forward") is method and not hasattr(module, "get_output_embeddings")
        if is_layers and owner_of(method) not in (HOST, "rocm_accel"):
            patches.note(foreign_note(f"the forward of a {type(module).__name__}", method))


def _live_methods() -> list[MethodType]:
    """All three steps run in one C call, since another thread cannot finish building a tuple that we hold."""
    objects: list[Any] = []
    fill = map(objects.extend, map(gc.get_objects, [None]))
    select = itertools.compress(objects, map(operator.is_, map(type, objects), itertools.repeat(MethodType)))
    # The list is among the objects, so it would otherwise keep them all alive.
    release = map(list.clear, [objects])
    return list(filter(None, itertools.chain(fill, select, release)))


def _release() -> None:
    """This runs once the classes have their own functions back."""
    for module in list(_adopted.values()):
        _adopt(module)
    _adopted.clear()


def _adopt(module: nn.Module) -> None:
    """Give the instance's copies of its class's ``forward`` the replacements that the class has now."""
    state, current = vars(module), type(module).forward

    def is_of_the_class(function: Any) -> bool:
        return inspect.unwrap(current, stop=lambda layer: layer is function) is function

    def renewed(function: Any) -> Any:
        bare = without_replacements(function)
        return (
            replaced_like(current, bare) if is_of_the_class(bare) and not is_in_force(function) else function
        )

    for name in _NAMES:
        if not (inspect.ismethod(method := state.get(name)) and method.__self__ is module):
            continue
        _adopted[id(module)] = module
        if (layer := renewed(method.__func__)) is not method.__func__:
            state[name] = MethodType(layer, module)
        # Mixed precision keeps the function in the closure of torch's autocast decorator.
        while hasattr(layer, "__wrapped__") and not is_of_the_class(layer):
            for cell in (getattr(layer, "__closure__", None) or ()) if owner_of(layer) == "torch" else ():
                if inspect.isfunction(contents_of(cell)):
                    cell.cell_contents = renewed(cell.cell_contents)
            layer = layer.__wrapped__

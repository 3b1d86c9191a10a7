"""Replacing a function of a modeling module, which the kernels library may have turned into a layer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType
from typing import Any

from rocm_accel.adapters.base import foreign_note, owner_of
from rocm_accel.adapters.patching import Method, Patches, Slot
from rocm_accel.adapters.probing.reflection import cells_of, function_of
from rocm_accel.adapters.transformers import HOST

#: It takes the host's function, and a call's arguments and keywords. It gives the call's result.
Around = Callable[[Method, tuple[Any, ...], dict[str, Any]], Any]


def hosts_function(slot: Slot, patches: Patches) -> Method | None:
    """Gives the function in a slot if it is the host's own, and we have not replaced it yet."""
    value = slot.get()
    function = function_of(value)
    if function is None or "rocm_accel" in (owner_of(function), owner_of(getattr(value, "forward", None))):
        return None
    if owner_of(function) != HOST:
        patches.note(foreign_note(slot.describe(), function))
        return None
    return function


def wrap_function(slot: Slot, around: Around, patches: Patches) -> None:
    """A layer is pickled by name, so we wrap its class's ``forward`` and do not replace it.

    That puts us ahead of its choice between the function and a Hub kernel, which 5.27 loads unasked.
    """
    layer = slot.get()

    def wrap_plain(original: Method) -> Method:
        def routed_function(*args: Any, **kwargs: Any) -> Any:
            return around(original, args, kwargs) if patches.active else original(*args, **kwargs)

        return routed_function

    def wrap_forward(original: Method) -> Method:
        host = functools.partial(original, layer)

        def routed_forward(instance: object, *args: Any, **kwargs: Any) -> Any:
            if instance is layer and patches.active:
                return around(host, args, kwargs)
            return original(instance, *args, **kwargs)

        return routed_forward

    if inspect.isfunction(layer):
        patches.wrap(slot, wrap_plain)
    else:
        patches.wrap(Slot(type(layer), "forward"), wrap_forward)
        patches.rely_on(slot)


def implementation_of(function: Method) -> CellType | None:
    """On import, transformers picks a package's kernel or its own reference, and keeps it in this cell."""
    return cells_of(function).get("implementation")

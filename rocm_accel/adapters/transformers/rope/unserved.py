"""RoPE that is not a function of tensors and tables. It is only counted, so the report names it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.guards import is_compiling
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.transformers import HOST
from rocm_accel.routing import router

#: A name is enough here, since a wrong guess costs a line in the report and changes no result.
_ROPE = re.compile(r"apply\w*_(rotary|rope)")


def patch_model(modeling: ModuleType, patches: Patches) -> None:
    """Runs after the functions that we route have been replaced."""
    classes = [
        c for c in vars(modeling).values() if isinstance(c, type) and c.__module__ == modeling.__name__
    ]
    for holder in (modeling, *classes):
        for name, value in list(vars(holder).items()):
            is_static = isinstance(value, staticmethod)
            function = value.__func__ if is_static else value
            # A module's private function is the helper of a public one, which is counted already.
            is_helper = holder is modeling and name.startswith("_")
            if (
                _ROPE.search(name)
                and not is_helper
                and inspect.isfunction(function)
                and owner_of(function) == HOST
            ):
                _count(Slot(holder, name), is_static, patches)


def _count(slot: Slot, is_static: bool, patches: Patches) -> None:
    cause = f"{slot.describe()} is not a function of tensors, cos and sin, which is the form that we route"

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            if patches.active and not is_compiling(HOST, "rope"):
                router.leave(HOST, "rope", cause)
            return original(*args, **kwargs)

        return counted

    patches.wrap(_StaticSlot(*slot) if is_static else slot, wrap)


class _StaticSlot(Slot):
    def set(self, value: Any) -> None:
        super().set(staticmethod(value))

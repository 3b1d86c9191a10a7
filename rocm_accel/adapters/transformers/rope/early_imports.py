"""Finding the modules that imported a function by name before it was replaced."""

from __future__ import annotations

import functools
import sys
from types import ModuleType

from rocm_accel.adapters.patching import Patches, without_replacements


def early_holders(name: str, function: object, patches: Patches) -> list[str]:
    """Name the modules outside transformers that hold the function under that name."""
    # A replacement from before the last disable() routes nothing either.
    return [path for path, held in _holders(name, patches) if without_replacements(held) is function]


@functools.lru_cache(maxsize=64)
def _holders(name: str, patches: Patches) -> list[tuple[str, object]]:
    """Each name is looked for once after each ``enable()``, since a later import gets the replacement."""
    return [
        (path, held)
        for path, module in sys.modules.copy().items()
        # getattr would make some modules import, or warn, for a name that they lack.
        if type(module) is ModuleType
        and (held := module.__dict__.get(name)) is not None
        and not path.startswith("transformers.")
    ]

"""Finding the modules that imported a function by name before it was replaced."""

from __future__ import annotations

import sys
from types import ModuleType


class EarlyImports:
    """Each name is looked for once after each ``enable()``, since a later import gets the replacement."""

    def __init__(self) -> None:
        self._holders: dict[str, list[tuple[str, object]]] = {}

    def holders(self, name: str, function: object) -> list[str]:
        """Name the modules outside transformers that hold the function under that name."""
        if name not in self._holders:
            self._holders[name] = [
                (path, held)
                for path, module in sys.modules.copy().items()
                # getattr would make some modules import, or warn, for a name that they lack.
                if type(module) is ModuleType
                and (held := module.__dict__.get(name)) is not None
                and not path.startswith("transformers.")
            ]
        # A replacement from before the last disable() routes nothing either.
        return [
            path
            for path, held in self._holders[name]
            if held is function or getattr(held, "__wrapped__", None) is function
        ]

"""Finding the modules that imported a function by name before it was replaced."""

from __future__ import annotations

import sys
from types import ModuleType


class EarlyImports:
    """For one installation. Each name is looked for once: a later import gets the replacement."""

    def __init__(self) -> None:
        self._holders: dict[str, list[tuple[str, object]]] = {}

    def holders(self, name: str, function: object) -> list[str]:
        """Those outside transformers, whose own modules are patched one by one."""
        if name not in self._holders:
            self._holders[name] = [
                (path, held)
                for path, module in sys.modules.copy().items()
                # Not getattr: some modules import, or warn, when asked for a name that they lack.
                if type(module) is ModuleType
                and (held := module.__dict__.get(name)) is not None
                and not path.startswith("transformers.")
            ]
        # The replacement of an earlier installation is as idle as the original.
        return [
            path
            for path, held in self._holders[name]
            if held is function or getattr(held, "__wrapped__", None) is function
        ]

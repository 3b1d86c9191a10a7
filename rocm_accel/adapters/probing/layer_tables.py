"""Code that makes a layer anew at each call, by its name in a table: ``ACT2FN[self.activation](gate)``."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from rocm_accel.adapters.probing.definitions import Definition


class DefinitionWithTables(Definition):
    """It follows the entries that the code can name, each through a layer like those that the code makes."""

    def __init__(
        self, hosts: Collection[str], target: Callable[..., Any], module: nn.Module | None, *arguments: object
    ) -> None:
        """``arguments`` are those of the call that may name an entry."""
        self._tables: dict[int, dict[Any, Any]] = {}
        self._words: set[str] = {value for value in arguments if isinstance(value, str)}
        #: A function whose argument for the name is None reads no entry.
        self._must_read = module is not None
        #: A definition holds modules weakly, and nothing else holds these.
        self._layers: list[Any] = []
        super().__init__(hosts, target, module)
        # Only now are all the names known that the code reads from the module.
        while self._tables:
            self._add_table(self._tables.popitem()[1])
        self._seen.clear()

    def _add_value(self, value: Any, names: Collection[str]) -> None:
        if isinstance(value, str):
            self._words.add(value)
        if isinstance(value, dict) and type(value).__getitem__ is not dict.__getitem__:
            if self._is_new("table", id(value)):
                self._tables[id(value)] = value
        else:
            super()._add_value(value, names)

    def _add_function(self, function: Any) -> None:
        self._words.update(word for word in function.__code__.co_consts if isinstance(word, str))
        super()._add_function(function)

    def _add_table(self, table: dict[Any, Any]) -> None:
        self._add_attributes(type(table), ("__getitem__",))
        if not (keys := sorted(self._words & table.keys())) and self._must_read:
            self._note_obstacle(f"it reads an entry of a {type(table).__name__} that we cannot find")
        for key in keys:
            # An entry is a class, or a class with its arguments.
            entry = self._add_item(table, key)
            self._add_value(entry, ())
            for part in entry if isinstance(entry, tuple) else (entry,):
                if isinstance(part, type):
                    self._add_attributes(part, ("__init__",))
            # Making the layer runs code, which has to be known by now.
            if not self.obstacle:
                self._layers.append(table[key])
                self._add_value(self._layers[-1], ())

"""Replacements that can be taken back without disturbing anyone else's."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any, NamedTuple

#: A host's function or method, or our replacement for it.
Method = Callable[..., Any]


class Slot(NamedTuple):
    """A place that holds a function: an attribute, or an item of a mapping."""

    owner: Any
    name: str

    def describe(self) -> str:
        owner = getattr(self.owner, "__name__", None)
        return f"{owner.rpartition('.')[2]}.{self.name}" if owner else f"the {self.name!r} entry"

    def get(self) -> Any:
        if isinstance(self.owner, MutableMapping):
            return self.owner.get(self.name)
        return getattr(self.owner, self.name, None)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, MutableMapping):
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


#: This says how each replacement was made. An attribute would be copied into other libraries' wrappers.
_origins: weakref.WeakKeyDictionary[Any, tuple[Patches, Callable[[Any], Any]]] = weakref.WeakKeyDictionary()


def is_replacement(function: Any) -> bool:
    return inspect.isfunction(function) and function in _origins


def is_in_force(function: Any) -> bool:
    return is_replacement(function) and _origins[function][0].active


def without_replacements(function: Any, down_to: Any = None) -> Any:
    """Take off our outermost replacements. Two of our ops may wrap the same function."""
    return inspect.unwrap(function, stop=lambda layer: layer is down_to or not is_replacement(layer))


def replaced_like(model: Any, function: Any) -> Any:
    """Put the replacements that ``model`` has around another function."""
    if not is_replacement(model):
        return function
    inner = replaced_like(model.__wrapped__, function)
    patches, make = _origins[model]
    return model if inner is model.__wrapped__ else patches.replacement_for(inner, make)


def namespaces() -> list[tuple[str, ModuleType, dict[str, Any]]]:
    """A lazy module would import, or warn, if it were asked for anything in the usual way."""
    modules = (item for item in sys.modules.copy().items() if issubclass(type(item[1]), ModuleType))
    return [(path, module, object.__getattribute__(module, "__dict__")) for path, module in modules]


def modules_holding(name: str) -> list[tuple[str, ModuleType, Any]]:
    """List each imported module that has this name, with its path and what it holds there."""
    return [
        (path, module, held) for path, module, names in namespaces() if (held := names.get(name)) is not None
    ]


class Patches:
    """The replacements that one op has made in one host, and its notes for the report.

    Another library may have wrapped or saved a replacement, which then outlives ``restore``. So every
    replacement checks ``active`` first, and passes the call on once that is false.
    """

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self.active = True
        self._made: list[tuple[Slot, Any, Any]] = []
        self._undo: list[Callable[[], None]] = []

    def note(self, remark: str) -> None:
        self.notes[remark] = None

    def wrap(self, slot: Slot, make_replacement: Callable[[Any], Any]) -> None:
        original = slot.get()
        slot.set(replacement := self.replacement_for(original, make_replacement))
        self._made.append((slot, original, replacement))

    def wrap_with_imports(self, slot: Slot, make_replacement: Callable[[Any], Any]) -> None:
        """Also reach the modules that have imported the function, and restore those that import ours."""

        def exchange(old: Any, new: Any) -> None:
            for _, module, held in modules_holding(slot.name):
                if held is old:
                    setattr(module, slot.name, new)

        original = slot.get()
        self.wrap(slot, make_replacement)
        exchange(original, replacement := slot.get())
        self.on_restore(lambda: exchange(replacement, original))

    def replacement_for(self, original: Any, make: Callable[[Any], Any]) -> Any:
        # It is a plain function, because torch.compile skips wrapt's proxies, and skips a wrapper that has
        # inherited the attributes of a compiled function.
        replacement = functools.update_wrapper(make(original), original, updated=())
        _origins[replacement] = self, make
        return replacement

    def has_wrapped(self, slot: Slot) -> bool:
        return any(made.owner is slot.owner and made.name == slot.name for made, _, _ in self._made)

    def rely_on(self, slot: Slot) -> None:
        """Record a slot that we did not change, but through which a replacement is reached."""
        self._made.append((slot, slot.get(), slot.get()))

    def on_restore(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def displaced(self) -> list[tuple[Slot, Any]]:
        """Return the slots that someone else has filled since, and with what."""
        held = ((slot, slot.get(), ours) for slot, _, ours in self._made)
        return [(slot, now) for slot, now, ours in held if without_replacements(now, ours) is not ours]

    def restore(self) -> None:
        self.active = False
        while self._made:
            slot, original, replacement = self._made.pop()
            if slot.get() is replacement:
                slot.set(original)
        while self._undo:
            self._undo.pop()()


class ImportWatch:
    """Calls a function once for a module: now if the module is imported, or else when it is."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[ModuleType], None]] = {}
        self._hooked: set[str] = set()

    def add(self, name: str, function: Callable[[ModuleType], None]) -> None:
        import wrapt

        self._waiting[name] = function
        # A hook cannot be withdrawn, so there is one for each module, however often we are enabled.
        if name not in self._hooked or sys.modules.get(name) is not None:
            self._hooked.add(name)
            wrapt.register_post_import_hook(lambda _: self._on_import(name), name)

    def cancel(self) -> None:
        self._waiting.clear()

    def _on_import(self, name: str) -> None:
        if function := self._waiting.pop(name, None):
            # A lazy package has put another object there by now.
            function(sys.modules[name])

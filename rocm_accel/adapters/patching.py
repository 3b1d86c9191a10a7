"""Replacements that can be taken back without disturbing anyone else's."""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple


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


def _leads_to(function: Any, replacement: Any) -> bool:
    """Two of our ops may wrap the same function."""
    if function is replacement:
        return True
    is_ours = getattr(function, "__globals__", {}).get("__name__", "").startswith("rocm_accel.")
    return is_ours and _leads_to(getattr(function, "__wrapped__", None), replacement)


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
        # A plain function, because torch.compile skips wrapt's proxies, and skips a wrapper that has
        # inherited the attributes of a compiled function.
        replacement = functools.update_wrapper(make_replacement(original), original, updated=())
        slot.set(replacement)
        self._made.append((slot, original, replacement))

    def has_wrapped(self, slot: Slot) -> bool:
        return any(made.owner is slot.owner and made.name == slot.name for made, _, _ in self._made)

    def rely_on(self, slot: Slot) -> None:
        """Record a slot that we did not change, but through which a replacement is reached."""
        self._made.append((slot, slot.get(), slot.get()))

    def on_restore(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def displaced(self) -> list[tuple[Slot, Any]]:
        """The slots that someone else has filled since, and with what."""
        return [(slot, slot.get()) for slot, _, ours in self._made if not _leads_to(slot.get(), ours)]

    def restore(self) -> None:
        self.active = False
        while self._made:
            slot, original, replacement = self._made.pop()
            if slot.get() is replacement:
                slot.set(original)
        while self._undo:
            self._undo.pop()()

"""The one kind of cache for what is worked out from a call's shapes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class BoundedCache(dict[Hashable, Any]):
    """It empties when it is full, so lengths that never repeat leave nothing behind.

    Reading it is a plain dictionary's look-up, which small calls can afford.
    """

    def __init__(self, most: int = 512) -> None:
        self._most = most

    def keep(self, key: Hashable, value: _Value) -> _Value:
        if len(self) >= self._most:
            self.clear()
        self[key] = value
        return value

"""Reading a host's arguments by name, whichever order its version puts them in."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rocm_accel.adapters.base import Unsupported

Arguments = dict[str, Any]


class Signature:
    """This binds arguments to a live signature, because ``inspect`` takes longer than a small kernel."""

    def __init__(
        self, function: object, where: str, needed: Collection[str], optional: Collection[str] = ()
    ) -> None:
        """``needed`` parameters must exist, and ``optional`` ones may. Any other is unknown."""
        if not callable(function):
            raise Unsupported(f"{where} is missing")
        parameters = {name: p for name, p in inspect.signature(function).parameters.items() if name != "ctx"}
        if missing := [name for name in needed if name not in parameters]:
            raise Unsupported(f"{where} takes ({', '.join(parameters)}), without {', '.join(missing)}")
        self._where = where
        self._names = tuple(parameters)
        self._defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self.unknown = [name for name in parameters if name not in needed and name not in optional]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments | str:
        """Return the arguments by name, or the reason why the call is left to the host."""
        bound = self._defaults.copy()
        bound.update(zip(self._names, args, strict=False), **kwargs)
        if len(bound) != len(self._names) or len(args) > len(self._names):
            return f"{self._where} was called with arguments that do not fit its signature"
        for name in self.unknown:
            if name not in self._defaults or not is_default(bound[name], self._defaults[name]):
                return f"{self._where} was given {name}, an argument that rocm_accel does not know"
        return bound


def positional_names(method: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and (value == default) is True)

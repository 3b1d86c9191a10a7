"""Watching a host's function from code that ``torch.compile`` traces."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from rocm_accel.adapters.probing.definitions import WatchedFunction
from rocm_accel.system.torch_internals import find

function_stack_length, function_stack_at = find("function_stack_length"), find("function_stack_at")


class TracedWatch(WatchedFunction):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        #: The compiler does not trace into an attribute of a Python module. It reads it again before each
        #: run, and compiles anew once it differs.
        self._live: Any = ModuleType("live")
        vars(self._live)["__getattr__"] = self._attribute

    def is_stock(self) -> bool:
        """Function modes show only in traced code, since the compiler takes them off their stack."""
        if function_stack_length is None or function_stack_at is None:
            return False
        modes = [function_stack_at(number) for number in range(function_stack_length())]
        return self._live.is_stock and all(type(mode).__module__.startswith("torch.") for mode in modes)

    def _attribute(self, name: str) -> bool:
        if name != "is_stock":
            raise AttributeError(name)
        return not self.obstacle()

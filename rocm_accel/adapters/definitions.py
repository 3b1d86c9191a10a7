"""Noticing that a function or module has been redefined since it was probed.

A ``Definition`` records every binding that the code reads: its own code, defaults and closure, the globals
and attributes that it names, and the same for each helper. Checking compares those bindings by identity.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import operator
import os
import sys
import weakref
from collections.abc import Callable, Collection
from itertools import dropwhile
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from rocm_accel.adapters.checkpointing import checkpoints
from rocm_accel.torch_internals import (
    GLOBAL_MODULE_HOOKS,
    MODULE_CHILDREN,
    MODULE_HOOKS,
    function_stack_at,
    function_stack_length,
)

_ABSENT: Any = object()
_OURS = __name__.partition(".")[0]
#: Their functions are taken at their word, so only their replacement is noticed.
_TRUSTED = {"torch", "numpy", *sys.stdlib_module_names} - {"unittest"}
_TENSOR_NAMESPACE = vars(Tensor)
_OPERATORS = (
    *("__add__", "__sub__", "__mul__", "__truediv__", "__matmul__", "__pow__", "__neg__", "__getitem__"),
    *("__radd__", "__rsub__", "__rmul__", "__iadd__", "__imul__"),
)
_GLOBAL_HOOKS = [getattr(torch_module, name) for name in GLOBAL_MODULE_HOOKS]
_own_hooks = operator.itemgetter(*MODULE_HOOKS)


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that a call of the module runs, the global ones included."""
    return [hook for hooks in (*_own_hooks(module.__dict__), *_GLOBAL_HOOKS) for hook in hooks.values()]


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's ``forward``."""
    state = module.__dict__
    return "forward" in state or any(_own_hooks(state)) or any(_GLOBAL_HOOKS)


class _ModuleState(NamedTuple):
    """It holds modules weakly, so that a definition can be stored under its module as a weak key."""

    module: weakref.ref[nn.Module]
    kind: type
    #: None where the module is not called, so that its hooks play no part.
    is_intercepted: bool | None
    attributes: list[tuple[str, Any]]
    children: list[tuple[str, weakref.ref[nn.Module]]]

    def holds(self) -> bool:
        reference, kind, was_intercepted, attributes, children = self
        module = reference()
        if module is None or type(module) is not kind:
            return False
        state = module.__dict__
        for name, value in attributes:
            if state.get(name, _ABSENT) is not value:
                return False
        for name, child in children:
            if state[MODULE_CHILDREN].get(name) is not child():
                return False
        return was_intercepted is None or is_intercepted(module) is was_intercepted


class Definition:
    """What ``target(...)`` means now, or ``target(module, ...)`` for a method. Make it before the probe.

    Parameters and buffers are not recorded: the caller reads them on every call. Nor are the attributes of
    ``module`` that are named in ``ignore``, such as layers that the caller still calls. Modes belong to a
    thread, so on a probe's thread pass the caller's ``foreign_mode()`` as ``mode``.
    """

    def __init__(
        self,
        target: Callable[..., Any],
        module: nn.Module | None = None,
        ignore: Collection[str] = (),
        mode: str | None = None,
    ) -> None:
        #: Why no probe can vouch for the target: a hook or a patch may count calls, or depend on the data.
        self.obstacle: str | None = None
        self._items: list[tuple[Any, str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._copies: list[tuple[Any, Any]] = []
        self._modules: list[_ModuleState] = []
        self._seen: set[tuple[Any, ...]] = set()
        self._ignore = ignore
        self._last_checkpoint = checkpoints.count
        self._mode = mode or foreign_mode()
        if self._mode:
            self.obstacle = f"{self._mode} is active, and may redefine any torch function"
        if module is not None:
            self._add_module(module, target)
        else:
            self._add_value(target, (), _package(target))
        for name in _OPERATORS:
            if name in _TENSOR_NAMESPACE:
                self._add_attribute(Tensor, name)
            self._add_value(getattr(Tensor, name), (), "torch")
        # Tensor inherits most methods from C++, and replacing one of those adds an entry.
        self._tensor_entries = len(_TENSOR_NAMESPACE)

    def holds(self) -> bool:
        """If not, make a new definition and probe again."""
        if self._is_unchanged():
            self._last_checkpoint = checkpoints.count
            return True
        # A hook may be gone by the time of the backward, but a recomputation must take its forward's route.
        recomputing = checkpoints.recomputing.number
        return recomputing is not None and recomputing <= self._last_checkpoint

    def _is_unchanged(self) -> bool:
        if (foreign_mode() if function_stack_length() else None) != self._mode:
            return False
        for mapping, key, value in self._items:
            if mapping.get(key, _ABSENT) is not value:
                return False
        try:
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
            for container, copy in self._copies:
                if container != copy:
                    return False
        except (AttributeError, ValueError, RuntimeError):
            # Deleted, or replaced by an array, whose comparison has no truth value.
            return False
        for state in self._modules:
            if not state.holds():
                return False
        return len(_TENSOR_NAMESPACE) == self._tensor_entries

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _note_obstacle(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _add_item(self, mapping: Any, key: str) -> Any:
        value = mapping.get(key, _ABSENT)
        if self._is_new("item", id(mapping), key):
            self._items.append((mapping, key, value))
        return value

    def _add_value(self, value: Any, names: Collection[str], home: str) -> None:
        """``names`` are those that the reading code uses, and ``home`` is the package that it belongs to."""
        package = _package(value)
        if value is _ABSENT or not self._is_new("value", id(value), tuple(names)):
            return
        if package == _OURS and hasattr(value, "__wrapped__"):
            self._add_value(value.__wrapped__, names, home)
        elif isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, ModuleType):
            for name in filter(vars(value).__contains__, names):
                self._add_value(self._add_item(vars(value), name), names, package)
        elif isinstance(value, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self._add_value(part, names, home)
        elif isinstance(value, MethodType):
            self._add_value(value.__func__, names, home)
        elif isinstance(value, (tuple, list, set, dict)):
            if not isinstance(value, tuple):
                self._copies.append((value, value.copy()))
            for item in value.values() if isinstance(value, dict) else value:
                self._add_value(item, names, home)
        elif hasattr(type(value), "__array__"):
            self._note_obstacle("it reads an array that is neither an argument nor a parameter")
        elif package != home and package not in _TRUSTED and callable(value):
            self._note_obstacle(
                f"it calls {getattr(value, '__name__', 'an object')}, which {package} put there"
            )
        elif package not in _TRUSTED and isinstance(value, FunctionType):
            self._add_function(value)
        elif package not in _TRUSTED or isinstance(value, SimpleNamespace):
            if not isinstance(value, type) and hasattr(value, "__dict__"):
                for name in names:
                    self._add_value(self._add_item(vars(value), name), names, package)
            self._add_attributes(value if isinstance(value, type) else type(value), names, package)

    def _add_attributes(self, kind: type, names: Collection[str], home: str) -> None:
        for name in names:
            if (value := inspect.getattr_static(kind, name, _ABSENT)) is _ABSENT:
                continue
            self._watch_member(kind, name)
            self._add_value(_function_in(value), (), home)

    def _watch_member(self, kind: type, name: str) -> None:
        if getattr(kind, name, None) is getattr(kind, name, _ABSENT):
            self._add_attribute(kind, name)
        else:
            # A class method is a new object at each look-up.
            for base in kind.__mro__:
                self._add_item(vars(base), name)

    def _add_attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        if self._is_new("attribute", id(owner), name):
            self._attributes.append((owner, name, value))
        return value

    def _add_function(self, function: FunctionType) -> list[str]:
        code = self._add_attribute(function, "__code__")
        home, names = _package(function), _names_in(code)
        file = function.__globals__.get("__file__")
        if file and os.path.basename(file) != os.path.basename(code.co_filename):
            self._note_obstacle(f"the code of {function.__name__} was replaced")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add_value(self._add_attribute(function, name), names, home)
        for cell in function.__closure__ or ():
            # An empty cell has nothing to record, and reading it would make the probe fail.
            with contextlib.suppress(ValueError):
                self._add_value(self._add_attribute(cell, "cell_contents"), names, home)
        for name in names:
            if name in function.__globals__ or hasattr(builtins, name):
                self._add_value(self._add_item(function.__globals__, name), names, home)
        self._add_attributes(Tensor, [name for name in names if name in _TENSOR_NAMESPACE], "torch")
        return names

    def _add_module(self, module: nn.Module, method: Callable[..., Any] | None = None) -> None:
        """With no method, the module is called."""
        kind = type(module)
        state = _ModuleState(weakref.ref(module), kind, None if method else is_intercepted(module), [], [])
        self._modules.append(state)
        if state.is_intercepted:
            self._note_obstacle(f"{kind.__name__} has a hook, or a forward of its own")
            return
        if nn.utils.parametrize.is_parametrized(module):
            self._note_obstacle(f"{kind.__name__} is parametrized")
            return
        if method is None:
            self._add_attributes(kind, ("__call__",), "torch")
        self._add_method(state, module, kind, "forward", method)

    def _add_method(
        self, state: _ModuleState, module: nn.Module, kind: type, name: str, function: Any = None
    ) -> None:
        if not self._is_new("method", id(module), kind, name):
            return
        if function is None:
            self._watch_member(kind, name)
            function = _function_in(inspect.getattr_static(kind, name))
        while _package(function) == _OURS and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        owner, *bases = dropwhile(lambda base: name not in vars(base), kind.__mro__)
        if not isinstance(function, FunctionType) or _package(function) != _package(owner):
            self._note_obstacle(f"{kind.__name__}.{name} was replaced by {_package(function)}")
            return
        names = self._add_function(function)
        for used in names:
            if used == name and "super" in names:
                self._add_method(state, module, next(base for base in bases if hasattr(base, name)), name)
            elif used not in self._ignore and self._is_new("member", id(module), used):
                self._add_member(state, module, used, names)

    def _add_member(self, state: _ModuleState, module: nn.Module, name: str, names: list[str]) -> None:
        home, value = _package(state.kind), vars(module).get(name, _ABSENT)
        if (child := vars(module)[MODULE_CHILDREN].get(name)) is not None:
            state.children.append((name, weakref.ref(child)))
            self._add_value(child, (), home)
        elif value is not _ABSENT and not isinstance(value, Tensor):
            state.attributes.append((name, value))
            self._add_value(value, names, home)
        elif hasattr(state.kind, name) and not hasattr(nn.Module, name):
            state.attributes.append((name, _ABSENT))
            if isinstance(_function_in(inspect.getattr_static(state.kind, name)), FunctionType):
                self._add_method(state, module, state.kind, name)
            else:
                self._add_attributes(state.kind, (name,), home)


class WatchedFunction:
    """Keeps a function's definition up to date. ``forget`` drops what was learned from the previous one."""

    def __init__(self, function: Callable[..., Any], forget: Callable[[], None] = lambda: None) -> None:
        self._function, self._forget = function, forget
        self._definition: Definition | None = None

    def obstacle(self) -> str | None:
        if self._definition is None or not self._definition.holds():
            self._forget()
            self._definition = Definition(self._function)
        return self._definition.obstacle


def foreign_mode() -> str | None:
    """The name of an active ``TorchFunctionMode``. torch's own change no formula."""
    modes = map(function_stack_at, range(function_stack_length()))
    return next((type(mode).__name__ for mode in modes if _package(mode) not in ("torch", _OURS)), None)


def _function_in(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _names_in(code: CodeType) -> list[str]:
    """The globals and attributes that the code, or a function or comprehension inside it, refers to."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return list(dict.fromkeys([*code.co_names, *(name for names in inner for name in names)]))


def _package(value: Any) -> str:
    """By a function's globals, since ``functools.wraps`` copies ``__module__``."""
    if type(value) is FunctionType:
        name = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        name = value.__name__
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]

"""Whether code is known, and whether it has been redefined since it was probed.

Code is known if all of it is the host's or torch's, and it holds no tensor that the caller does not pass on.

A ``Definition`` records every binding that the code reads: its own code, defaults and closure, the globals
and attributes that it names, and the same for each helper. Checking compares those bindings by identity.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from rocm_accel.adapters.checkpointing import checkpoints
from rocm_accel.adapters.probing.hooks import CALL_PATH, is_intercepted
from rocm_accel.adapters.probing.reflection import (
    ABSENT,
    LOOK_UPS,
    contents_of,
    function_in,
    names_in,
    package_of,
)
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.system.torch_internals import (
    MODULE_BUFFERS,
    MODULE_CHILDREN,
    MODULE_PARAMETERS,
)

_OURS = __name__.partition(".")[0]
#: The code of these packages is known, whatever the host.
_TRUSTED = {_OURS, "torch", "numpy", *sys.stdlib_module_names} - {"unittest"}
_PLAIN_CODE = (FunctionType, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, type)
_CARRIERS = (FunctionType, MethodType, functools.partial, nn.Module)
_TENSOR_NAMESPACE = vars(Tensor)
_OPERATORS = (
    *("__add__", "__sub__", "__mul__", "__truediv__", "__matmul__", "__pow__", "__neg__", "__getitem__"),
    *("__radd__", "__rsub__", "__rmul__", "__iadd__", "__imul__"),
)


class _ModuleState(NamedTuple):
    """The state holds modules weakly, so that a definition can be stored under its module as a weak key."""

    module: weakref.ref[nn.Module]
    #: This is the class without parametrizations. PEFT adds them for each call, which makes a new class.
    kind: type
    #: This is None where the module is not called, so that its hooks play no part.
    is_intercepted: bool | None
    attributes: list[tuple[str, Any]]
    children: list[tuple[str, weakref.ref[nn.Module]]]
    #: This says of each name that the code reads whether it is parametrized.
    parametrized: dict[str, bool]
    check: Callable[[nn.Module], bool]

    def holds(self) -> bool:
        reference, kind, was_intercepted, attributes, children, parametrized, check = self
        module = reference()
        if module is None:
            return False
        if (type(module) is not kind or True in parametrized.values()) and (
            type_before_parametrizations(module) is not kind
            or any(is_parametrized(module, name) != was for name, was in parametrized.items())
        ):
            return False
        state = module.__dict__
        for name, value in attributes:
            if (now := state.get(name, ABSENT)) is not value and not _is_equal(now, value):
                return False
        for name, child in children:
            if state[MODULE_CHILDREN].get(name) is not child():
                return False
        return was_intercepted is None or check(module) is was_intercepted


class Definition:
    """What ``target(...)`` means now, or ``target(module, ...)`` for a method or a member's name.

    The parameters and buffers of ``module`` are not recorded: the caller reads them on every call. Nor are
    its attributes that are named in ``ignore``, such as layers that the caller still calls.
    """

    _is_intercepted = staticmethod(is_intercepted)

    def __init__(
        self,
        hosts: Collection[str],
        target: Callable[..., Any] | str,
        module: nn.Module | None = None,
        ignore: Collection[str] = (),
    ) -> None:
        #: This says why the code is unknown. No probe can clear it: it may depend on width, mode or time.
        self.obstacle: str | None = None
        self._items: list[tuple[Any, str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._copies: list[tuple[Any, Any]] = []
        self._modules: list[_ModuleState] = []
        self._seen: set[tuple[Any, ...]] = set()
        self._known, self._ignore = {*hosts, *_TRUSTED}, ignore
        #: A class that gains a member may hide what its instances or its bases hold.
        self._sizes = [(_TENSOR_NAMESPACE, len(_TENSOR_NAMESPACE))]
        if module is not None:
            self._add_module(module, target)
        else:
            self._add_value(target, ())
        for name in _OPERATORS:
            if name in _TENSOR_NAMESPACE:
                self._add_attribute(Tensor, name)
            self._add_value(getattr(Tensor, name), ())
        self._seen.clear()

    def holds(self) -> bool:
        """Once this is false, the caller must make a new definition and probe again."""
        for mapping, key, value in self._items:
            if mapping.get(key, ABSENT) is not value:
                return False
        try:
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
            for container, copy in self._copies:
                if container != copy:
                    return False
            for state in self._modules:
                if not state.holds():
                    return False
        except (AttributeError, ValueError, RuntimeError):
            # It was deleted, or replaced by an array, whose comparison has no truth value.
            return False
        for namespace, size in self._sizes:  # noqa: SIM110
            if len(namespace) != size:
                return False
        return True

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _note_obstacle(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _add_item(self, mapping: Any, key: str) -> Any:
        value = mapping.get(key, ABSENT)
        if self._is_new("item", id(mapping), key):
            self._items.append((mapping, key, value))
        return value

    def _add_value(self, value: Any, names: Collection[str]) -> None:
        """``names`` are those that the reading code uses."""
        package = package_of(value)
        if value is ABSENT or not self._is_new("value", id(value), tuple(names)):
            return
        if package == _OURS and hasattr(value, "__wrapped__"):
            self._add_value(value.__wrapped__, names)
        elif isinstance(value, nn.Module):
            self._add_child(value)
        elif isinstance(value, ModuleType):
            for name in filter(vars(value).__contains__, names):
                self._add_value(self._add_item(vars(value), name), names)
        elif type(value) is functools.partial:
            for part in (value.func, value.args, value.keywords):
                self._add_value(part, names)
        elif isinstance(value, MethodType):
            if isinstance(owner := value.__self__, nn.Module):
                self._add_child(owner, value.__func__)
            else:
                self._add_value(value.__func__, names)
                self._add_inside([owner])
        elif isinstance(value, (tuple, list, set, dict)):
            if isinstance(value, OrderedDict):
                # Its own copy would look each key up, for which ``ACT2FN`` makes a new module.
                self._copies.append((value, OrderedDict(value.items())))
            elif not isinstance(value, tuple):
                self._copies.append((value, value.copy()))
            for item in value.values() if isinstance(value, dict) else value:
                self._add_value(item, names)
        elif hasattr(type(value), "__array__"):
            self._note_obstacle("it reads an array that is neither an argument nor a parameter")
        elif callable(value) and not self._is_known(value):
            name = getattr(value, "__name__", type(value).__name__)
            self._note_obstacle(f"it calls {name}, which {package} put there")
        elif isinstance(value, FunctionType) and self._is_followed(value):
            self._add_function(value)
        elif isinstance(value, FunctionType):
            self._add_inside(map(contents_of, value.__closure__ or ()))
        elif package not in _TRUSTED or isinstance(value, SimpleNamespace):
            if not isinstance(value, type) and hasattr(value, "__dict__"):
                for name in names:
                    self._add_value(self._add_item(vars(value), name), names)
            self._add_attributes(value if isinstance(value, type) else type(value), names)

    def _is_known(self, value: Any) -> bool:
        """Objects of torch's and Python's, such as a scripted function, hold anybody's code."""
        if (package := package_of(value)) in ("typing", "numpy") or isinstance(value, _PLAIN_CODE):
            return package in self._known
        if type(value).__name__ == "OpOverloadPacket":
            return str(value).partition(".")[0] in self._known - _TRUSTED
        if package in _TRUSTED:
            return hasattr(value, "__wrapped__") and self._is_known(value.__wrapped__)
        return package in self._known

    def _add_inside(self, values: Iterable[Any]) -> None:
        """What a decorator or a method holds may be anybody's code, as with torch.compile."""
        for value in filter(callable, values):
            if isinstance(value, _CARRIERS) or package_of(value) not in _TRUSTED:
                self._add_value(value, ())

    def _is_followed(self, function: FunctionType) -> bool:
        """A function that is not followed is taken at its word, so only its replacement is noticed."""
        asks_what_is_installed = str(function.__globals__.get("__name__")).endswith(".import_utils")
        return package_of(function) not in _TRUSTED and not asks_what_is_installed

    def _add_attributes(self, kind: type, names: Collection[str]) -> None:
        for name in names:
            if (value := inspect.getattr_static(kind, name, ABSENT)) is ABSENT:
                continue
            self._watch_member(kind, name)
            self._add_value(function_in(value), ())

    def _watch_member(self, kind: type, name: str) -> None:
        if getattr(kind, name, None) is getattr(kind, name, ABSENT):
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

    def _add_function(self, function: FunctionType) -> None:
        if not self._is_new("function", function):
            return
        code = self._add_attribute(function, "__code__")
        names = names_in(code)
        file = function.__globals__.get("__file__")
        if file and os.path.basename(file) != os.path.basename(code.co_filename):
            self._note_obstacle(f"the code of {function.__name__} was replaced")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add_value(self._add_attribute(function, name), names)
        for cell in function.__closure__ or ():
            if contents_of(cell) is not ABSENT:
                self._add_value(self._add_attribute(cell, "cell_contents"), names)
        for name in names:
            if name in function.__globals__ or hasattr(builtins, name):
                self._add_value(self._add_item(function.__globals__, name), names)
        self._add_attributes(Tensor, [name for name in names if name in _TENSOR_NAMESPACE])

    def _add_child(self, module: nn.Module, method: Callable[..., Any] | None = None) -> None:
        """Adds a module that the code calls. We would skip it with all that it holds."""
        followed = {name for name, _ in self._add_module(module, method).children}
        state = vars(module)
        # A container calls layers that its code does not name, so a change to them would go unseen.
        tables = state[MODULE_PARAMETERS], state[MODULE_BUFFERS], {*state[MODULE_CHILDREN].keys()} - followed
        if any(tables) or any(isinstance(value, Tensor) for value in state.values()):
            self._note_obstacle(f"{type(module).__name__} has tensors or layers of its own")

    def _watch_module(self, module: nn.Module, is_called: bool) -> _ModuleState:
        kind, check = type_before_parametrizations(module), self._is_intercepted
        state = _ModuleState(
            weakref.ref(module), kind, check(module) if is_called else None, [], [], {}, check
        )
        self._modules.append(state)
        return state

    def _add_module(self, module: nn.Module, entry: Callable[..., Any] | str | None = None) -> _ModuleState:
        """``entry`` is the method or the member that runs. With none, the module is called."""
        state = self._watch_module(module, is_called=not entry)
        kind = state.kind
        for base in kind.__mro__[:-1]:
            if base is not nn.Module and self._is_new("class", base):
                self._sizes.append((vars(base), len(vars(base))))
                for name in ("__getattr__", "__getattribute__"):
                    self._add_value(vars(base).get(name, ABSENT), ())
        if state.is_intercepted:
            self._note_obstacle(f"{kind.__name__} has a hook, or a forward of its own")
        elif any(_changes_look_ups(base) for base in kind.__mro__ if package_of(base) not in self._known):
            self._note_obstacle(f"{kind.__name__} comes from {package_of(kind)}")
        elif isinstance(entry, str):
            self._add_member(state, module, entry, [])
        elif entry:
            self._add_method(state, module, kind, entry.__name__, entry)
        else:
            self._add_attributes(kind, CALL_PATH)
            self._add_method(state, module, kind, "forward")
        return state

    def _add_method(
        self, state: _ModuleState, module: nn.Module, kind: type, name: str, function: Any = None
    ) -> None:
        if not self._is_new("method", id(module), kind, name):
            return
        if function is None:
            self._watch_member(kind, name)
            function = function_in(inspect.getattr_static(kind, name))
        if not isinstance(function, FunctionType) or package_of(function) not in self._known:
            self._note_obstacle(f"{kind.__name__}.{name} comes from {package_of(function)}")
            return
        self._add_value(function, ())
        # Beneath any decorators lies the function that reads the module. It is followed even if torch's.
        if isinstance(inner := inspect.unwrap(function), FunctionType):
            function = inner
        self._add_function(function)
        names = names_in(function.__code__)
        bases = [base for base in kind.__mro__ if name in vars(base)][1:]
        for used in names:
            if used == name and "super" in names and bases:
                self._add_method(state, module, bases[0], name)
            elif used not in self._ignore and self._is_new("member", id(module), used):
                self._add_member(state, module, used, names)

    def _add_member(self, state: _ModuleState, module: nn.Module, name: str, names: list[str]) -> None:
        """Looks where Python would: at a property, the instance, the class, and then torch's tables."""
        value = vars(module).get(name, ABSENT)
        member = ABSENT if hasattr(nn.Module, name) else inspect.getattr_static(state.kind, name, ABSENT)
        child = vars(module)[MODULE_CHILDREN].get(name)
        state.parametrized[name] = is_parametrized(module, name)
        if state.parametrized[name]:
            self._note_obstacle(f"{state.kind.__name__} is parametrized")
        elif value is not ABSENT and not isinstance(member, property):
            if not isinstance(value, Tensor):
                # A function that is bound to the module would keep it alive.
                state.attributes.append((name, weakref.ref(value) if isinstance(value, _CARRIERS) else value))
                self._add_value(value, names)
        elif member is not ABSENT or child is not None or not LOOK_UPS.isdisjoint(names):
            if value is ABSENT:
                state.attributes.append((name, ABSENT))
            if isinstance(function_in(member), FunctionType):
                self._add_method(state, module, state.kind, name)
            elif member is not ABSENT:
                self._add_attributes(state.kind, (name,))
            elif child is not None:
                state.children.append((name, weakref.ref(child)))
                self._add_value(child, ())


class WatchedFunction:
    """Keeps the definition of a host's function up to date. ``forget`` drops what was learned before."""

    def __init__(self, function: Callable[..., Any], forget: Callable[[], None] = lambda: None) -> None:
        self._function, self._forget = function, forget
        self._definition: Definition | None = None
        self._last_checkpoint = 0

    def obstacle(self) -> str | None:
        if self._definition is not None and self._definition.holds():
            self._last_checkpoint = checkpoints.count
        # A hook may be gone by the time of the backward, but a recomputation must take its forward's route.
        elif self._definition is None or (checkpoints.recomputing.number or math.inf) > self._last_checkpoint:
            self._forget()
            self._definition = Definition((package_of(self._function),), self._function)
            self._last_checkpoint = checkpoints.count
        return self._definition.obstacle or foreign_mode()


def _changes_look_ups(kind: type) -> bool:
    """A subclass's other methods count only where the host's code calls them."""
    return any(name.startswith("__") and name != "__init__" and callable(x) for name, x in vars(kind).items())


def _is_equal(now: Any, then: Any) -> bool:
    if type(then) is weakref.ref:
        return now is not None and then() is now
    return type(now) is type(then) and type(now) in (int, float, str, list) and now == then

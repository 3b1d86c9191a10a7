"""Reading Python's own objects without running them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from rocm_accel.adapters.base import owner_of

ABSENT: Any = object()
#: With these, code names an attribute by a string.
LOOK_UPS = frozenset(("getattr", "hasattr"))


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def function_in(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def names_in(code: CodeType) -> list[str]:
    """Lists the globals and attributes that the code, or a function or comprehension inside it, refers to."""
    names = [*code.co_names]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier() and not LOOK_UPS.isdisjoint(names):
            names.append(constant)
    return list(dict.fromkeys(names))


def module_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def package_of(value: Any) -> str:
    """Extends ``owner_of`` to any value. An instance is its class's, whatever ``__module__`` it was given."""
    if type(value) is FunctionType or type(value).__name__ == "cython_function_or_method":
        return owner_of(value)
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, BuiltinFunctionType):
        name = value.__module__ or type(value.__self__).__module__
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]


def function_of(value: object) -> Callable[..., Any] | None:
    """Gives the value itself, or the function that the kernels library has turned into this layer object."""
    if inspect.isfunction(value):
        return value
    if not (isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name")):
        return None
    cells = cells_of(inspect.unwrap(type(value).forward))
    return cells["func"].cell_contents if "func" in cells else None

"""Calling another library's function by keyword, against the signature that it has today."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from rocm_accel.reporting.reasons import Unusable
from rocm_accel.system import torch_internals


def import_first(*names: str, having: str) -> ModuleType:
    """Import the first module that has ``having``. A module that has moved may leave an empty package."""
    for name in names:
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not name.startswith(error.name or ""):
                raise
        else:
            if hasattr(module, having):
                return module
    raise Unusable(f"{names[0]} has no {having}", "install a supported version")


def parameters_of(function: Callable[..., Any], name: str) -> dict[str, bool] | None:
    """Map each parameter to whether it is required. Return None if the signature cannot be read."""
    parameters = inspect.signature(function).parameters.values()
    if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return {p.name: p.default is p.empty for p in parameters if p.kind is not p.VAR_KEYWORD}
    # AITER's decorators hide the signature, but register it as the schema of a torch op.
    op = getattr(torch.ops.aiter, name, None) or getattr(torch.ops.aiter, f"wrapper_{name}", None)
    if op is None:
        return None
    arguments = torch_internals.schema_of(op.default).arguments
    return {a.name: not a.has_default_value() for a in arguments if a.name != "dummy"}


def bind(module: object, name: str, passed: Iterable[str], **fixed: Any) -> Callable[..., Any]:
    """Return the function, once it is known to take all the keywords in ``passed`` and to need no others.

    It is also given those of ``fixed`` that it has: versions add parameters, some of them required.
    """
    function = getattr(module, name, None)
    parameters = None if function is None else parameters_of(function, name)
    if function is None or parameters is None:
        raise Unusable(f"{name} is missing, or its signature cannot be read", "install a supported version")
    if missing := [keyword for keyword in passed if keyword not in parameters]:
        raise Unusable(f"this version's {name} takes no {', '.join(missing)}")
    if unknown := [p for p, required in parameters.items() if required and p not in (*passed, *fixed)]:
        raise Unusable(f"this version's {name} needs {', '.join(unknown)}, which we do not know")
    return functools.partial(function, **{keyword: fixed[keyword] for keyword in fixed.keys() & parameters})

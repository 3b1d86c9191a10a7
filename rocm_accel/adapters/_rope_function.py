"""Routing a host's RoPE that is a ``torch.autograd.Function``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..routing import _router
from ._patches import Patches, Slot
from ._seam import is_compiling
from ._signature import Arguments, Signature


def route_apply(
    host: str,
    module: ModuleType,
    name: str,
    signature: Signature,
    serve: Callable[[Arguments], Any],
    patches: Patches,
) -> None:
    """Have ``serve`` answer the class's ``apply``, or return None for the host's own code.

    The class stays the same object, so callers that imported it are reached too. Its ``forward`` and
    ``backward`` either both run or both do not, whatever a fork does in them.
    """
    function = getattr(module, name)
    previous = inspect.getattr_static(function, "apply")
    was_inherited = "apply" not in vars(function)

    # After a graph break the compiler would go on to trace our own code, frame by frame.
    @torch.compiler.disable
    def answer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = signature.bind(args, kwargs)
        return _router.decline(host, "rope", arguments) if isinstance(arguments, str) else serve(arguments)

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A subclass has a forward of its own.
        is_ours = patches.active and cls is function and not is_compiling(host, "rope")
        result = answer(args, kwargs) if is_ours else None
        return previous.__get__(None, cls)(*args, **kwargs) if result is None else result

    replacement: Any = classmethod(apply)

    def undo() -> None:
        if vars(function).get("apply") is not replacement:
            return
        if was_inherited:
            del function.apply
        else:
            function.apply = previous

    function.apply = replacement
    patches.on_restore(undo)
    patches.rely_on(Slot(module, name))

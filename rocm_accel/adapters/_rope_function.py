"""Routing a host's RoPE that is a ``torch.autograd.Function``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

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

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A subclass has a forward of its own.
        if patches.active and cls is function and not is_compiling(host, "rope"):
            arguments = signature.bind(args, kwargs)
            if isinstance(arguments, str):
                _router.decline(host, "rope", arguments)
            elif (result := serve(arguments)) is not None:
                return result
        return previous.__get__(None, cls)(*args, **kwargs)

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

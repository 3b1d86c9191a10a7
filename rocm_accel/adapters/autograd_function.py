"""Routing a host's RoPE that is a ``torch.autograd.Function``."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.guards import is_compiling
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.signature import Arguments, Signature
from rocm_accel.routing import router
from rocm_accel.routing.router import Route, RouteCache

_SCALARS = frozenset((type(None), bool, int, str))


def route_apply(
    host: str,
    module: ModuleType,
    name: str,
    signature: Signature,
    serve: Callable[[Arguments], Any],
    patches: Patches,
) -> None:
    """Have ``serve`` answer the class's ``apply``, or return the ``Route`` to the host's own code.

    The class stays the same object, so callers that imported it are reached too. Its ``forward`` and
    ``backward`` either both run or both do not, whatever a fork does in them.
    """
    function = getattr(module, name)
    previous = inspect.getattr_static(function, "apply")
    was_inherited = "apply" not in vars(function)
    left_to_host = RouteCache()

    # After a graph break the compiler would go on to trace our own code, frame by frame.
    @torch.compiler.disable
    def answer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = signature.bind(args, kwargs)
        if isinstance(arguments, str):
            return router.decline(host, "rope", arguments)
        result = serve(arguments)
        if isinstance(result, Route) and result.is_stable:
            left_to_host.keep(_shapes_of(args), result)
        return result

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A subclass has a forward of its own.
        if patches.active and cls is function and not is_compiling(host, "rope"):
            # A plan leaves small calls to the host, and translating one again would cost as much as it does.
            if left_to_host and (route := left_to_host.get(_shapes_of(args))):
                route.count()
            elif not isinstance(result := answer(args, kwargs), Route):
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


def _shapes_of(args: tuple[Any, ...]) -> Hashable:
    return tuple(
        [
            x if type(x) in _SCALARS else (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else repr(x)
            for x in args
        ]
    )

"""Routing a host's RoPE that is a ``torch.autograd.Function``."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.adapters.guards import is_compiling
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.signature import Arguments, Signature
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.ops.rope.runner import Rotation, rotate_on, tables_of
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route, RouteCache
from rocm_accel.running.interception import foreign_mode, why_intercepted

_SCALARS = frozenset((type(None), bool, int, str))


class Translation(NamedTuple):
    """The kernel calls that stand in for one call of the host."""

    calls: Sequence[RopeCall]
    #: Back ends that a switch of the host's names.
    order: tuple[str, ...] = ()
    #: From the rotated tensors, the host's result. None where that is the only rotated tensor.
    finish: Callable[[list[Tensor]], Any] | None = None
    baseline: Baseline = Baseline.FUSED


class _Known(NamedTuple):
    route: Route
    #: None for the host's own code.
    repeated: Rotation | None = None
    #: Where among the arguments each of the tables lies. An absent one is at -1.
    places: Sequence[int] = ()


def route_apply(
    host: str,
    module: ModuleType,
    name: str,
    signature: Signature,
    translate: Callable[[Arguments], Translation | Route],
    patches: Patches,
) -> None:
    """Route the class's ``apply``. ``translate`` may answer with the route to the host's own code.

    The class stays the same object, so callers that imported it are reached too. Its ``forward`` and
    ``backward`` either both run or both do not, whatever a fork does in them.
    """
    function = getattr(module, name)
    previous = inspect.getattr_static(function, "apply")
    was_inherited = "apply" not in vars(function)
    known_calls = RouteCache()
    # By the first argument's shape and dtype alone: for these even the full key would show in the time.
    small_calls = RouteCache()

    # After a graph break the compiler would go on to trace our own code, frame by frame.
    @torch.compiler.disable
    def run(args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable) -> Any:
        """The result, or None for the host's own code."""
        arguments = signature.bind(args, kwargs)
        found = (
            router.leave_or_raise(host, "rope", arguments)
            if isinstance(arguments, str)
            else translate(arguments)
        )
        if isinstance(found, Route):
            route = found
        else:
            route = router.choose(host, "rope", found.calls, found.baseline, found.order)
            if found.baseline is Baseline.SMALL and route.backend is None and route.is_stable:
                small_calls.keep((args[0].shape, args[0].dtype), route)
        if key is not None and route.is_stable and (known := _learn(route, found, args)):
            known_calls.keep(key, known)
        if isinstance(found, Route) or route.backend is None:
            return None
        # The hosts' gradients are laid out like their results.
        results = [y for call in found.calls for y in rotate_on(route.backend, call, call.out_order)]
        return results[0] if found.finish is None else found.finish(results)

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A subclass has a forward of its own.
        if patches.active and cls is function and not is_compiling(host, "rope"):
            if small_calls and (small := small_calls.get((args[0].shape, args[0].dtype))):
                small.counter.calls += 1
            elif (known := known_calls.get(key := None if kwargs else _key(args))) is None:
                if (result := run(args, kwargs, key)) is not None:
                    return result
            else:
                known.route.counter.calls += 1
                if known.repeated is not None:
                    padded = (*args, None)
                    return known.repeated(args[:1], [padded[place] for place in known.places])[0]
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


def _key(args: tuple[Any, ...]) -> Hashable:
    """Equal for calls that translate alike. None for one that has to be looked at in full."""
    key: list[Hashable] = []
    for x in args:
        if type(x) in _SCALARS:
            key.append(x)
        elif type(x) is Tensor and not x.is_neg():
            key.append((x.shape, x.stride(), x.dtype, x.device, x.requires_grad))
        elif type(x) is list and all(type(item) is int for item in x):
            key.append(tuple(x))
        else:
            return None
    return None if why_intercepted() or foreign_mode() else tuple(key)


def _learn(route: Route, found: Translation | Route, args: tuple[Any, ...]) -> _Known | None:
    """A call can be repeated if it rotates the first argument, and its tables are views of others."""
    if isinstance(found, Route) or route.backend is None:
        return _Known(route)
    call = found.calls[0]
    if found.finish is not None or call.tensors[0] is not args[0] or route.backend.repeater(call) is None:
        return None
    # The hosts give their tables no gradient, even those that ask for one.
    starts = [_memory(x) if type(x) is Tensor and not x.requires_grad else None for x in args]
    wanted = [None if table is None else _memory(table) for table in tables_of(call)]
    if any(start is not None and starts.count(start) != 1 for start in wanted):
        return None
    places = [-1 if start is None else starts.index(start) for start in wanted]
    return _Known(route, Rotation(route.backend, call, call.out_order), places)


def _memory(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.dtype, tensor.numel()

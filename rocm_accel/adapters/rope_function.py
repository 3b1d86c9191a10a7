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
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route, RouteCache
from rocm_accel.running.binding import Run, bind, run_on
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import KnownCalls

_SCALARS = frozenset((type(None), bool, int, str))


class Translation(NamedTuple):
    """The kernel calls that stand in for one call of the host."""

    calls: Sequence[RopeCall]
    #: A switch of the host's may name these back ends.
    order: tuple[str, ...] = ()
    #: It makes the host's result from the rotated tensors. Without it, the result is the only one of them.
    finish: Callable[[list[Tensor]], Any] | None = None
    baseline: Baseline = Baseline.FUSED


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
    known_calls = KnownCalls()
    # These are known by the first argument's shape and dtype, since the full key would show in their time.
    small_calls = RouteCache()

    # After a graph break the compiler would go on to trace our own code, frame by frame.
    @torch.compiler.disable
    def run(args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable) -> Any:
        """Gives the result, or None for the host's own code."""
        arguments = signature.bind(args, kwargs)
        found = (
            router.leave_or_raise(host, "rope", arguments)
            if isinstance(arguments, str)
            else translate(arguments)
        )
        if isinstance(found, Route):
            if key is not None:
                known_calls.remember(key, found, None, None)
            return None
        route = router.choose(host, "rope", found.calls, found.baseline, found.order)
        if route.backend is None:
            if found.baseline is Baseline.SMALL and route.is_stable:
                small_calls.keep((args[0].shape, args[0].dtype), route)
            if key is not None:
                known_calls.remember(key, route, None, None)
            return None
        # The hosts' gradients are laid out like their results.
        calls = [call._replace(grad_order=call.out_order) for call in found.calls]
        if key is not None and found.finish is None and (repeat := _repeater(route, calls[0], args)):
            known_calls.remember(key, route, calls[0], repeat)
        results = [y for call in calls for y in run_on(route.backend, call)]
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
                counter, repeat = known
                counter.calls += 1
                if repeat is not None:
                    return repeat(args)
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
    """It is equal for calls that translate alike, and None for one that has to be looked at in full."""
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


def _repeater(route: Route, call: RopeCall, args: tuple[Any, ...]) -> Run | None:
    """A call can be repeated if it rotates the first argument, and its tables are views of others."""
    # The hosts give their tables no gradient, even those that ask for one.
    starts = [_memory(x) if type(x) is Tensor and not x.requires_grad else None for x in args]
    tables = call[2:6]
    if call.first is not args[0] or any(x is not None and starts.count(_memory(x)) != 1 for x in tables):
        return None
    views = [None if x is None else (starts.index(_memory(x)), x.shape, x.stride()) for x in tables]
    run = bind(route.backend, call)
    return lambda args: run(args[0], None, *[x and args[x[0]].as_strided(x[1], x[2]) for x in views])[0]


def _memory(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.dtype, tensor.numel()

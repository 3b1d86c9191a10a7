"""From the arguments of a transformers RoPE function to a neutral call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rocm_accel.adapters.guards import is_compiling, route_to_host
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.probing import rotations
from rocm_accel.adapters.probing.definitions import Definition, WatchedFunction
from rocm_accel.adapters.probing.probe import Probe, Require
from rocm_accel.adapters.probing.rotations import Behaviour, Parameters, Usage
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES
from rocm_accel.ops.rope.call import LAYOUT_AXES, RopeCall
from rocm_accel.routing import router
from rocm_accel.running.binding import bind
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import KnownCalls

_OPTION_TYPES = (type(None), bool, int, str)


class Translator:
    def __init__(self, function: Callable[..., Any], parameters: Parameters, patches: Patches) -> None:
        self._function = function
        self._patches = patches
        self._parameters = parameters
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self._probe = Probe(self._recognise)
        self._watched = WatchedFunction(function, self._forget)
        #: Every layer repeats the first one's call, and translating it would cost more than its kernel.
        self._calls = KnownCalls()

    def _forget(self) -> None:
        self._parameters = Parameters.of(self._function) or self._parameters
        self._calls.clear()

    def wrap_function(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def routed_rope(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and routed_rope.__defaults__:
                # Whoever set these on the module's function meant the original.
                original.__defaults__, routed_rope.__defaults__ = routed_rope.__defaults__, None
            return self.around(original, args, kwargs)

        return routed_rope

    def around(self, host: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._run(args, kwargs)
        return host(*args, **kwargs) if result is None else result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | Sequence[Tensor] | None:
        if not self._patches.active or (torch.compiler.is_compiling() and is_compiling(HOST, "rope")):
            return None
        results = self._route(args, kwargs)
        return results[0] if results and len(results) == 1 else results

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor] | None:
        if args and type(args[0]) is Tensor and (unrouted := router.why_unrouted(device := args[0].device)):
            if (route := self._calls.get(device)) is None:
                route = self._calls[device] = router.leave(HOST, "rope", unrouted)
            else:
                route.counter.calls += 1
            return None
        if reason := self._watched.obstacle():
            self._decline(f"is not the stock function: {reason}")
            return None
        layouts = [(x.shape, x.stride(), x.dtype, x.device) if type(x) is Tensor else x for x in args]
        key = *layouts, *kwargs.items()
        try:
            counter, bound = self._calls[key]
        except (KeyError, TypeError):
            return self._route_anew(args, kwargs, key)
        if bound is None:
            counter.calls += 1
            return None
        run, count, cos_at, sin_at = bound
        if why_intercepted(args[: count + 2]):
            return self._route_anew(args, kwargs, key)
        counter.calls += 1
        return run(args[0], args[1] if count == 2 else None, args[cos_at], args[sin_at], None, None)

    def _route_anew(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable
    ) -> Sequence[Tensor] | None:
        if (call := self._translate(args, kwargs)) is None:
            return None
        route, count = router.choose(HOST, "rope", (call,)), len(call.tensors())
        cos_at, sin_at = map(self._parameters.names.index, ("cos", "sin"))
        leading = [*map(type, args[: count + 2])]
        run = route.backend and bind(route.backend, call)
        if max(cos_at, sin_at) == count + 1 and leading == [Tensor] * (count + 2):
            self._calls.remember(key, route, call, run and (run, count, cos_at, sin_at))
        return run and run(*call[:6])

    def _translate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RopeCall | None:
        """Gives the op's call, or None after counting why there is none."""
        names, tensor_names, defaults = self._parameters
        options = defaults.copy()
        options.update(zip(names, args, strict=False), **kwargs)
        first, cos, sin = options.pop(names[0], None), options.pop("cos", None), options.pop("sin", None)
        has_second = len(tensor_names) > 1 and options.get(names[1]) is not None
        tensors = (first, options.pop(names[1])) if has_second else (first,)
        if first is None or cos is None or sin is None or len(args) > len(names):
            return self._decline("was called with arguments that do not fit its signature")
        if route_to_host(HOST, "rope", (*tensors, cos, sin)):
            return None
        for name, value in options.items():
            if type(value) not in _OPTION_TYPES:
                return self._decline(f"was given {name}, which is not known to be harmless")

        shape, table_shape = first.shape, cos.shape
        if not shape or not table_shape:
            return self._decline("was given a scalar")
        sizes = len(tensors), len(shape), shape[-1], len(table_shape), table_shape[-1]
        usage = Usage(*sizes, cos.dtype, tuple(options.items()))
        if isinstance(behaviour := self._probe.behaviour(self._function, first, usage), str):
            return self._decline(behaviour)
        if not _fit_together(tensors, cos, sin, behaviour.form.layout):
            return self._decline("was given tensors that are empty, or differ in length, dtype or device")
        return RopeCall.of(tensors, cos, sin, *behaviour)

    def _recognise(self, function: Any, x: Tensor, usage: Usage, require: Require) -> Behaviour:
        require(Definition(HOST_PACKAGES, function))
        return rotations.recognise(self._probed(), self._parameters.tensors, x, usage)

    def _probed(self) -> Callable[..., Any]:
        return self._function

    def _decline(self, what: str) -> RopeCall | None:
        router.leave_or_raise(HOST, "rope", f"{self._name} {what}")
        return None


def _fit_together(tensors: tuple[Tensor, ...], cos: Tensor, sin: Tensor, layout: str) -> bool:
    """Whether the call is the probed one at another size, with no broadcasting that the probe lacked."""
    batch_axis, length_axis, head_axis = LAYOUT_AXES[layout]
    first, last = tensors[0], tensors[-1]
    shape, last_shape, table_shape = [*first.shape], [*last.shape], cos.shape
    if 0 in shape or 0 in last_shape or len(shape) != len(last_shape):
        return False
    last_shape[head_axis] = shape[head_axis]
    return (
        last_shape == shape
        and table_shape[-2] == shape[length_axis]
        and (len(table_shape) == 2 or table_shape[0] in (1, 1 if batch_axis is None else shape[batch_axis]))
        and sin.shape == table_shape
        and last.dtype == first.dtype
        and sin.dtype == cos.dtype
        and first.device == last.device == cos.device == sin.device
    )

"""Routing the RoPE functions of a modeling module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from rocm_accel.adapters.base import foreign_note, owner_of
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.probing.rotations import Parameters
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.rope import complex_tables, unserved
from rocm_accel.adapters.transformers.rope.early_imports import EarlyImports
from rocm_accel.adapters.transformers.rope.translation import Translator, function_of
from rocm_accel.ops.interception import why_intercepted
from rocm_accel.ops.rope.repeated import RepeatedRope
from rocm_accel.ops.rope.runner import rotate_on
from rocm_accel.routing import router
from rocm_accel.routing.router import RouteCache

_OURS = "rocm_accel"


@functools.lru_cache(maxsize=1)
def _early_imports(patches: Patches) -> EarlyImports:
    return EarlyImports()


def patch_model(module: ModuleType, patches: Patches) -> None:
    for name, value in list(vars(module).items()):
        function = None if name.startswith("_") else function_of(value)
        if function is None:
            continue
        translator: type[Translator] = _CachingTranslator
        if (parameters := Parameters.of(function)) is None:
            if not complex_tables.is_candidate(function):
                continue
            translator, parameters = _ComplexTranslator, complex_tables.PARAMETERS
        slot = Slot(module, name)
        if owner_of(function) == _OURS or owner_of(getattr(value, "forward", None)) == _OURS:
            continue
        if owner_of(function) != HOST:
            patches.note(foreign_note(slot.describe(), function))
        elif value is function:
            patches.wrap(slot, translator(function, parameters, patches).wrap_function)
            for holder in _early_imports(patches).holders(name, function):
                patches.note(
                    f"{holder} imported {slot.describe()} before enable(), and its calls are not routed"
                )
        else:
            patches.wrap(
                Slot(type(value), "forward"),
                translator(function, parameters, patches).wrap_layer(value),
            )
            patches.rely_on(slot)
    unserved.patch_model(module, patches)


class _CachingTranslator(Translator):
    """Every layer repeats the first one's call, and translating it again would cost more than its kernel."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls = RouteCache()

    def _forget(self) -> None:
        super()._forget()
        self._calls.clear()

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | tuple[Tensor, ...] | None:
        if is_compiling() or not (self._patches.active and args and type(args[0]) is Tensor):
            return super()._run(args, kwargs)
        if unrouted := self._calls.get(args[0].device):
            unrouted.counter.calls += 1
            return None
        if self._watched.obstacle():
            return super()._run(args, kwargs)
        layouts = [(x.shape, x.stride(), x.dtype, x.device) if type(x) is Tensor else x for x in args]
        key = *layouts, *kwargs.items()
        try:
            route, repeated, count, cos_at, sin_at = self._calls[key]
        except (KeyError, TypeError):
            return self._run_and_cache(args, kwargs, key)
        if repeated is None:
            route.counter.calls += 1
            return None
        if why_intercepted(args[: count + 2]):
            return super()._run(args, kwargs)
        route.counter.calls += 1
        results = repeated(args[:count], (args[cos_at], args[sin_at], None, None))
        return results[0] if count == 1 else results

    def _run_and_cache(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable
    ) -> Tensor | tuple[Tensor, ...] | None:
        device = args[0].device
        if reason := router.why_unrouted(device):
            self._calls.keep(device, router.leave(HOST, "rope", reason))
            return None
        if (call := self._translate(args, kwargs)) is None:
            return None
        route, count = router.find(HOST, "rope", (call,)), len(call.tensors)
        backend: Any = route.backend
        cos, sin = map(self._parameters.names.index, ("cos", "sin"))
        leading = [*map(type, args[: count + 2])]
        are_positional = max(cos, sin) == count + 1 and leading == [Tensor] * (count + 2)
        if are_positional and route.is_stable:
            self._calls.keep(key, (route, backend and RepeatedRope(backend, call), count, cos, sin))
        route.counter.calls += 1
        results = backend and rotate_on(backend, call)
        return results[0] if results and count == 1 else results


class _ComplexTranslator(_CachingTranslator):
    def _probed(self) -> Callable[..., Any]:
        return complex_tables.with_real_tables(self._function)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | tuple[Tensor, ...] | None:
        if is_compiling() or not self._patches.active:
            return super()._run(args, kwargs)
        if (real := complex_tables.real_arguments(self._function, args, kwargs)) is None:
            self._decline("was not given two tensors and a plain complex table")
            return None
        return super()._run(real, {})

"""Routing a call and running it. A call with an earlier one's layout skips the routing."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from rocm_accel.registry import DIRECT
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.running import binding
from rocm_accel.running.binding import Run, tensor_count
from rocm_accel.running.interception import why_intercepted

NOTHING_TO_COMPUTE = "there is nothing to compute"


class KnownCalls(router.RouteCache):
    """It maps a caller's key to a route's counter, and to the bound back end or None for the host's code."""

    def remember(self, key: Hashable, route: router.Route, call: Any, run: Any) -> Any:
        """Gives ``run`` back. It is kept only if every call with this key would take the same route."""
        if route.is_stable and not (route.backend and route.backend.checks_values(call)):
            self.keep(key, (route.counter, run))
        return run


class Runner:
    """Routes, counts and runs one op's calls from one host."""

    def __init__(
        self,
        host: str,
        op: str,
        call_type: Any,
        bind: Callable[[Any, Any], Run] = binding.bind,
        baseline: Callable[[Any], Baseline] = lambda call: Baseline.UNFUSED,
    ) -> None:
        """An op passes its own ``bind`` if it has steps before or after its back end."""
        self._host, self._op, self._call_type, self._bind, self._baseline = (
            host,
            op,
            call_type,
            bind,
            baseline,
        )
        self._count = tensor_count(call_type)
        self._known = KnownCalls()

    def run(self, fields: tuple[Any, ...]) -> Any:
        """Takes a call's fields, whose tensors are plain and fit each other. None leaves it to the host."""
        tensors = fields[: self._count]
        # Small calls pay for every step here. The tensors share one device, and a loop beats a comprehension.
        parts = [fields[0].device, fields[self._count :]]
        for x in tensors:
            parts += (None,) if x is None else (x.shape, x.stride(), x.dtype)
        key = tuple(parts)
        if known := self._known.get(key):
            counter, run = known
            counter.calls += 1
        elif any(x is not None and (x.is_meta or not x.numel()) for x in tensors):
            router.leave(self._host, self._op, NOTHING_TO_COMPUTE)
            return None
        else:
            call = self._call_type(*fields)
            route = router.choose(self._host, self._op, (call,), self._baseline(call))
            run = self._known.remember(key, route, call, route.backend and self._bind(route.backend, call))
        return run and run(*tensors)


class PublicRunner(Runner):
    """Serves an op's public function, which takes any tensors and has no host's code to fall back on."""

    def __init__(
        self,
        op: str,
        call_type: Any,
        reference: Callable[[Any], Any],
        compiled: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        """``compiled`` is the op's ``CustomOp``. Without one, the compiler traces and fuses the reference."""
        super().__init__(DIRECT, op, call_type, **options)
        self._reference, self._compiled = reference, compiled or reference

    def result(self, *fields: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._compiled(self._call_type(*fields))
        if reason := why_intercepted(fields[: self._count]):
            router.leave_or_raise(DIRECT, self._op, reason)
        elif (result := self.run(fields)) is not None:
            return result
        return self._reference(self._call_type(*fields))

"""Routing the two functions in which Megatron rotates without Transformer Engine.

``apply_rotary_pos_emb`` looks them up in each call, so it is reached under any name, and it still decides
what is fused. The packed function gathers each token's angles and passes them to the dense one. We skip
that where a kernel can find the positions, and otherwise let it run and route its dense calls.
"""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters import aiter_switch
from rocm_accel.adapters.base import foreign_note
from rocm_accel.adapters.guards import is_compiling
from rocm_accel.adapters.megatron import HOST, bounds, formulas, translation
from rocm_accel.adapters.megatron.formulas import Behaviour, Usage
from rocm_accel.adapters.megatron.translation import LATENT_NAMES, Options, Packing
from rocm_accel.adapters.patching import Method, Patches, Slot
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.probe import Probe, Require
from rocm_accel.adapters.signature import Arguments, Signature
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.routing import router
from rocm_accel.routing.router import NoBackend, Route
from rocm_accel.running import as_stock
from rocm_accel.running.binding import bind, layouts
from rocm_accel.running.runner import NOTHING_TO_COMPUTE, KnownCalls

#: This is a call's result, the counted route to the host, or None if the calls inside it are to be routed.
Outcome = Tensor | Route | None


def patch(module: ModuleType, patches: Patches) -> None:
    for kind in (_Dense, _Packed):
        slot = Slot(module, kind.name)
        if (function := slot.get()) is None or getattr(function, "__globals__", None) is vars(module):
            patches.wrap_with_imports(slot, kind(function, patches).wrap)
        else:
            patches.note(foreign_note(slot.describe(), function))


def _decline(reason: str) -> Route:
    return router.leave_or_raise(HOST, "rope", reason)


class _Function:
    name: str
    tensors: tuple[str, ...]
    further_options: tuple[str, ...] = ()

    def __init__(self, function: Any, patches: Patches) -> None:
        names = inspect.signature(function).parameters if callable(function) else ()
        self._latent_name = LATENT_NAMES[LATENT_NAMES[0] not in names]
        needed = (*self.tensors, "rotary_interleaved", self._latent_name, "mscale")
        self._signature = Signature(function, self.name, needed, (*Options._fields, *self.further_options))
        self._function, self._patches, self._probe = function, patches, Probe(self._recognise)
        self._known = KnownCalls()

    def wrap(self, original: Method) -> Method:
        # After a graph break the compiler would go on to trace our own code, frame by frame.
        @torch.compiler.disable
        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
            outcome = None if as_stock.thread.is_running else self._route(args, kwargs)
            if isinstance(outcome, Route):
                return as_stock.run(original, *args, **kwargs)
            return outcome

        def routed_rope(*args: Any, **kwargs: Any) -> Any:
            result = run(args, kwargs) if self._patches.active and not self._is_compiling() else None
            return original(*args, **kwargs) if result is None else result

        return routed_rope

    def _is_compiling(self) -> bool:
        raise NotImplementedError

    def _rotate(self, arguments: Arguments, options: Options, order: tuple[str, ...]) -> Outcome:
        raise NotImplementedError

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        if isinstance(arguments := self._signature.bind(args, kwargs), str):
            return _decline(arguments)
        tensors = [arguments.get(name) for name in self.tensors]
        if any(x is None for x in tensors):
            return _decline(f"{self.name} was called without one of its tensors")
        if isinstance(order := aiter_switch.order_for(HOST, *tensors), Route):  # type: ignore[arg-type]
            return order
        t, freqs = arguments["t"], arguments["freqs"]
        if not t.numel() or not freqs.numel():
            return router.leave(HOST, "rope", NOTHING_TO_COMPUTE)
        if isinstance(options := translation.why_malformed(t, freqs) or Options.of(arguments), str):
            return _decline(options)
        return self._rotate(arguments, options, order)

    def _recognise(self, function: Method, like: Tensor, usage: Usage, require: Require) -> Behaviour:
        require(Definition((HOST,), function))
        with_options = functools.partial(function, **usage.options.keywords(self._latent_name))
        return as_stock.run(formulas.recognise, with_options, like, usage)

    def _run(self, call: RopeCall, behaviour: Behaviour, order: tuple[str, ...]) -> Tensor | Route:
        """Gives the result, or the route to the host, which is not counted yet."""
        if not behaviour.is_contiguous:
            call = call._replace(out_order=None)
        tensors = call[:6]
        if known := self._known.get(key := (call[6:], *layouts(tensors))):
            counter, run = known
        else:
            if order:
                aiter_switch.require_aiter(HOST, (call,))
            if (route := router.find(HOST, "rope", (call,), order=order)).backend is None:
                return route
            counter, run = route.counter, self._known.remember(key, route, call, bind(route.backend, call))
        counter.calls += 1
        return run(*tensors)[0]


class _Dense(_Function):
    name = "_apply_rotary_pos_emb_bshd"
    tensors = ("t", "freqs")

    def _is_compiling(self) -> bool:
        return is_compiling(HOST, "rope")

    def _rotate(self, arguments: Arguments, options: Options, order: tuple[str, ...]) -> Outcome:
        t, freqs = arguments["t"], arguments["freqs"]
        if isinstance(call := translation.dense_call(t, freqs, options), str):
            return _decline(call)
        if isinstance(found := self._probe.behaviour(self._function, t, Usage.of(t, freqs, options)), str):
            return _decline(f"{self.name} {found}")
        result = self._run(call, found, order)
        return result.count() if isinstance(result, Route) else result


class _Packed(_Function):
    name = "_apply_rotary_pos_emb_thd"
    tensors = ("t", "cu_seqlens", "freqs")
    further_options = ("cp_group", "max_seqlen")

    def _is_compiling(self) -> bool:
        """The dense function counts the trace."""
        return torch.compiler.is_compiling()

    def _rotate(self, arguments: Arguments, options: Options, order: tuple[str, ...]) -> Outcome:
        t, cu_seqlens, freqs = map(arguments.__getitem__, self.tensors)
        # 0.12 takes no group. Given max_seqlen, 0.20 never waits for the device, so we must not either.
        if (group := arguments.get("cp_group")) is None or arguments.get("max_seqlen") is not None:
            return None
        size, rank = group.size(), group.rank()
        if t.ndim != 3 or freqs.shape[1:-1] != (1, 1) or not 0 <= rank < size:
            return None
        packing = Packing(size, rank, len(freqs) == len(t) * size)
        found = self._probe.behaviour(self._function, t, Usage.of(t, freqs, options, packing))
        if isinstance(found, str) or not bounds.fit(cu_seqlens, t, len(freqs), size):
            return None
        call = translation.packed_call(t, freqs, cu_seqlens, options, packing, found.runs_on)
        try:
            result = self._run(call, found, order)
        except NoBackend:
            # AITER lacks most packed forms, but takes their dense calls.
            return None
        return None if isinstance(result, Route) else result

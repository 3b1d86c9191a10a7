"""Running known code once for each way in which it is called, and remembering what it did."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from rocm_accel.adapters.checkpointing import checkpoints
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.observation import Unrecognized
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices
from rocm_accel.system.threads import on_fresh_thread
from rocm_accel.system.torch_internals import MODULE_IS_REPLICA

Behaviour = TypeVar("Behaviour")
#: This is given the definition of the code that is about to run, and raises unless that code is known.
Require = Callable[[Definition], None]
#: Code whose options or attributes change at every step would otherwise be probed for ever.
_MOST_PROBES = 64


class NotStock(Exception):
    """The code is not known, so it cannot be probed. The message follows its name."""


class NotTheOp(str):
    """The reason for stock code that only looked like the op, and so is the host's by design."""


class _Findings(Generic[Behaviour]):
    """What is known about one owner in one kind of call."""

    def __init__(self) -> None:
        #: The entry that held last comes first.
        self.entries: list[tuple[Definition, Behaviour | str]] = []
        #: This lists what calls have got, each with the number of the last checkpoint before its last call.
        self._history: deque[list[Any]] = deque(maxlen=_MOST_PROBES)

    def current(self) -> Behaviour | str | None:
        for place, (definition, behaviour) in enumerate(self.entries):
            if definition.holds():
                if place:
                    self.entries.insert(0, self.entries.pop(place))
                return behaviour
        return None

    def route(self, now: Behaviour | str) -> Behaviour | str:
        """A recomputation sees the module as it is now, but stays ours or the host's as in its forward."""
        history = self._history
        if (number := checkpoints.recomputing.number) is not None:
            then = next((behaviour for behaviour, last in tuple(history) if last >= number), now)
            now = then if isinstance(then, str) or isinstance(now, str) else now
        if history and history[-1][0] is now:
            history[-1][1] = checkpoints.count
        else:
            history.append([now, checkpoints.count])
        return now


class Probe(Generic[Behaviour]):
    def __init__(self, recognise: Callable[[Any, Tensor, Any, Require], Behaviour]) -> None:
        """``recognise`` gets the arguments of ``behaviour``, and may raise ``Unrecognized``.

        It runs under the call's autocast and no other mode. It calls its last argument before it runs any
        code of the host's, and its result stands while the last such definition holds.
        """
        self._recognise = recognise
        self._known: weakref.WeakKeyDictionary[Any, dict[Hashable, _Findings[Behaviour]]] = (
            weakref.WeakKeyDictionary()
        )

    def behaviour(self, owner: Any, x: Tensor, usage: Hashable) -> Behaviour | str:
        """Returns what a module or function does, or else a reason that follows its name.

        ``usage`` holds all that ``recognise`` reads from the call, other than the dtype and device of ``x``.
        """
        if reason := foreign_mode():
            return f"cannot be routed: {reason}"
        kind = "cuda" if x.is_cuda else "cpu"
        key = x.dtype, x.device, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind), usage
        try:
            findings = self._known[owner][key]
        except KeyError:
            findings = _Findings()
        except TypeError:
            return "defines __eq__, and so cannot be told from others"
        if (now := findings.current()) is None and (now := self._why_not_now(owner, x)) is None:
            findings.entries.insert(0, self._learn(owner, x, usage))
            self._known.setdefault(owner, {})[key] = findings
            now = findings.entries[0][1]
        return findings.route(now)

    def _why_not_now(self, owner: Any, x: Tensor) -> str | None:
        if reason := why_intercepted((x,)):
            return f"cannot be routed: {reason}"
        if devices.is_stream_capturing(x.device):
            return "has not been probed yet, and a probe cannot run during graph capture"
        if getattr(owner, MODULE_IS_REPLICA, False):
            return "is a replica, which DataParallel makes anew at each step: use DistributedDataParallel"
        if sum(len(findings.entries) for findings in self._known.get(owner, {}).values()) >= _MOST_PROBES:
            return "changes too often, or is called with too many shapes, to be checked each time"
        return None

    def _learn(self, owner: Any, x: Tensor, usage: Hashable) -> tuple[Definition, Behaviour | str]:
        kind, definitions = x.device.type, []
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def require(definition: Definition) -> None:
            definitions.append(definition)
            if definition.obstacle:
                raise NotStock(f"runs code that is not stock: {definition.obstacle}")

        def recognise() -> Behaviour | str:
            # Leaving the outermost autocast of any thread would empty the cache of the caller's.
            torch.autocast_increment_nesting()
            # A probe can begin inside a backward pass, whose own thread is then waiting for it.
            with (
                torch.autocast(kind, *autocast, cache_enabled=False),
                torch.autograd.set_multithreading_enabled(False),
            ):
                try:
                    return self._recognise(owner, x, usage, require)
                except NotStock as error:
                    return str(error)
                except Unrecognized as error:
                    return NotTheOp(error)

        behaviour = on_fresh_thread(recognise)
        return definitions[-1], behaviour

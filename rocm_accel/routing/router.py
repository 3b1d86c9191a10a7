"""The choice of back end. It is made once for each kind of call, and stands until the settings change."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from rocm_accel import registry
from rocm_accel import settings as settings_module
from rocm_accel.routing import counts, ranks, tuning
from rocm_accel.routing.backend import TOO_SMALL, Backend, Rival
from rocm_accel.routing.plan_file import Choice
from rocm_accel.settings import HOST, Settings

if TYPE_CHECKING:
    import torch


class NoBackend(RuntimeError):
    def __init__(self, host: str, op: str, reasons: Sequence[str]) -> None:
        super().__init__(host, op, reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        host, op, _ = self.args
        lines = "".join(f"\n  {reason}" for reason in self.reasons)
        return f"rocm_accel is strict, and no back end can serve this {op} call ({host}):{lines}"


class Request(NamedTuple):
    host: str
    op: str
    kinds: tuple[Any, ...]
    rival: Rival
    #: Of the first call that asked, as a tuned plan counts it.
    size: int


@dataclass(slots=True)
class Route:
    request: Request
    name: str
    backend: Backend[Any, Any] | None
    reasons: tuple[str, ...]
    counter: counts.Counter
    named: bool = False
    vetted: bool = False
    compared: bool = False
    #: Reached past an objection, which may not hold for the next call of the same shapes.
    is_detour: bool = False
    #: The back ends ahead of this one that vetting turned away, and why.
    barred: dict[str, str] = field(default_factory=dict)

    def count(self) -> None:
        self.counter.calls += 1


class _Kind(NamedTuple):
    """All that is kept for a kind of call, since hashing one takes microseconds."""

    choices: Sequence[Choice]
    #: By the plan's choice for a call's size, and the objections to that call.
    routes: dict[Hashable, Route]


_settings_in_force: Settings | None = None
#: Differs whenever the settings do, so that compiled code can guard on it.
settings_token = ""
_tuned: tuning.Tuning | None = None
_kinds: dict[Hashable, _Kind] = {}
_newest: Route | None = None
_devices: dict[torch.device, str | None] = {}
#: What adapters have learnt about calls that recur. It holds until the settings change.
shortcuts: OrderedDict[Hashable, Any] = OrderedDict()
_MAX_SHORTCUTS = 256
_left = threading.local()


def configure(new: Settings | None) -> None:
    """None goes back to the environment's settings, which the public ops follow without ``enable()``."""
    global _settings_in_force, _tuned, _newest, settings_token
    _settings_in_force, settings_token = new, str(hash(repr(new)))
    _tuned = tuning.Tuning(new.plan) if new and new.plan else None
    _newest = None
    _kinds.clear()
    _devices.clear()
    shortcuts.clear()


def settings() -> Settings:
    if (current := _settings_in_force) is None:
        order = HOST if settings_module.read_switch("ROCM_ACCEL") is False else None
        configure(current := settings_module.resolve(registry.NAMES, rope=order, attention=order))
    return current


def remember(key: Hashable, shortcut: object) -> None:
    shortcuts[key] = shortcut
    if len(shortcuts) > _MAX_SHORTCUTS:
        shortcuts.popitem(last=False)


def last_route() -> Route | None:
    """The newest one since the settings changed."""
    return _newest


def is_planned(host: str, op: str, device: torch.device, size: int) -> bool:
    return _tuned is not None and _tuned.takes_any(host, op, device, size)


def why_unrouted(device: torch.device) -> str | None:
    """Why a host's tensors on this device are not ours to route, or None if they are."""
    if device not in _devices:
        from rocm_accel import devices

        platform = devices.platform(device)
        if platform == "other":
            _devices[device] = f"{device.type} tensors are never routed"
        elif platform == "rocm" or settings().anywhere:
            _devices[device] = None
        else:
            _devices[device] = f"{platform} is not an AMD GPU; enable(anywhere=True) routes it too"
    return _devices[device]


def leave(host: str, op: str, reason: str) -> None:
    """Count a call that is the host's by design."""
    host_counter(host, op, reason).calls += 1


def host_counter(host: str, op: str, reason: str) -> counts.Counter:
    """For a shortcut, which then counts such calls by itself."""
    return counts.counter(host, op, HOST, (reason,))


def decline(host: str, op: str, reason: str) -> None:
    """Count a call that no back end can serve, for a reason common to them all."""
    if settings().strict:
        raise NoBackend(host, op, [reason])
    leave(host, op, reason)


def choose(
    host: str, op: str, calls: Sequence[Any], rival: Rival = Rival.UNFUSED, order: tuple[str, ...] = ()
) -> Any:
    """The back end for the kernel calls that make up one host call, or None for the host's own code.

    ``order`` names back ends on the user's behalf, where the settings name none.
    """
    route = find(host, op, calls, rival, order)
    route.counter.calls += 1
    if route.backend is None and not route.is_detour:
        _left.counter = route.counter
    return route.backend


def take_host_counter() -> counts.Counter | None:
    """If this thread's last choice was the host, and would be for the same call again: that route's counter.

    A seam asks before it routes a call, to clear the answer, and after, to make a shortcut of it.
    """
    return vars(_left).pop("counter", None)


def find(
    host: str, op: str, calls: Sequence[Any], rival: Rival = Rival.UNFUSED, order: tuple[str, ...] = ()
) -> Route:
    """The vetted route that ``choose`` would take, without counting a call."""
    global _newest
    kinds = tuple([call.kind() for call in calls])
    current = _settings_in_force or settings()
    if (known := _kinds.get(key := (host, kinds, rival, order))) is None:
        known = _kinds[key] = _Kind(_tuned.choices_for(host, op, kinds, rival) if _tuned else (), {})
    planned = tuning.nearest(known.choices, tuning.size_of(op, calls)) if known.choices else None
    objections: tuple[tuple[str, str], ...] = ()
    barred: dict[str, str] = {}
    while True:
        if (route := known.routes.get((planned, objections))) is None:
            request = Request(host, op, kinds, rival, tuning.size_of(op, calls))
            route = _first_candidate(request, current.named.get(op, order), planned, dict(objections))
            route.is_detour = bool(objections)
            _newest = known.routes[planned, objections] = route
        objection = route.backend and next(filter(None, map(route.backend.objection, calls)), None)
        if route.backend and not objection and not route.vetted:
            from rocm_accel.routing import vetting

            trial = (op, route.name, route.backend)
            verdicts = (vetting.verdict(*trial, kind, route.named, current) for kind in kinds)
            objection = next(filter(None, verdicts), None)
            route.vetted = not objection
            barred.update({route.name: objection} if objection else {})
        if not objection:
            if not route.compared:
                route.compared = True
                ranks.compare(host, op, kinds, route.name, rival, planned)
            route.barred = barred
            return route
        objections += ((route.name, objection),)


def why_no_candidate(request: Request) -> str | None:
    """Ahead of a call, and without trying any kernel."""
    host, op, kinds, rival, size = request
    named = settings().named.get(op, ())
    planned = tuning.nearest(_tuned.choices_for(host, op, kinds, rival), size) if _tuned else None
    route = _first_candidate(request, named, planned, {})
    return None if route.backend else "; ".join(route.reasons)


def _first_candidate(
    request: Request, named: tuple[str, ...], planned: str | None, objections: dict[str, str]
) -> Route:
    host, op, kinds, rival, _ = request
    reasons: list[str] = []
    by_design = False

    def route(name: str, backend: Backend[Any, Any] | None) -> Route:
        counter = counts.counter(host, op, name, tuple(reasons))
        return Route(request, name, backend, tuple(reasons), counter, bool(named))

    if _tuned and not named:
        choice = (
            f"{planned} was the fastest at about this size" if planned else "it has no choice for this call"
        )
        reasons.append(f"plan: {choice}")
    for name in named or dict.fromkeys(filter(None, (planned, *registry.DEFAULT_ORDER[op]))):
        is_chosen = bool(named) or name == planned
        if name == HOST:
            reasons += [f"{HOST}: named in the settings"] * bool(named)
            return route(HOST, None)
        if rival is Rival.SMALL and not is_chosen:
            reasons.append(TOO_SMALL)
            return route(HOST, None)
        backend = registry.load(op, name)
        against = (
            [objections[name]]
            if name in objections
            else [r for kind in kinds for r in backend.refusals(kind)]
        )
        if not against and not is_chosen:
            against = [reason for kind in kinds if (reason := backend.needs_naming(kind))]
        if not against and not is_chosen:
            against = [reason for kind in kinds if (reason := backend.no_gain(kind, rival))]
            by_design |= bool(against)
        if not against:
            return route(name, backend)
        reasons += [f"{name}: {reason}" for reason in dict.fromkeys(against)]
    if settings().strict and not by_design:
        raise NoBackend(host, op, reasons)
    return route(HOST, None)

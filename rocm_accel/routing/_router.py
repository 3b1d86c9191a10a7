"""The choice of back end. It is made once for each kind of call, and stands until the settings change."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .. import _settings
from .._settings import HOST, Settings
from ..backends import _table
from ..backends._base import Backend, Rival
from . import _counts, _ranks

if TYPE_CHECKING:
    import torch


@dataclass(slots=True)
class Route:
    name: str
    backend: Backend[Any, Any] | None
    counter: _counts.Counter
    named: bool = False
    vetted: bool = False
    compared: bool = False
    #: The back ends ahead of this one that vetting turned away, and why.
    barred: dict[str, str] = field(default_factory=dict)

    def count(self) -> None:
        self.counter.calls += 1


_settings_in_force: Settings | None = None
_routes: dict[Hashable, Route] = {}
_devices: dict[torch.device, str | None] = {}


def configure(new: Settings | None) -> None:
    """None goes back to the environment's settings, which the public ops follow without ``enable()``."""
    global _settings_in_force
    _settings_in_force = new
    _routes.clear()
    _devices.clear()


def settings() -> Settings:
    global _settings_in_force
    if _settings_in_force is None:
        order = HOST if _settings.read_switch("ROCM_ACCEL") is False else None
        _settings_in_force = _settings.resolve(_table.NAMES, rope=order, attention=order)
    return _settings_in_force


def why_unrouted(device: torch.device) -> str | None:
    """Why a host's tensors on this device are not ours to route, or None if they are."""
    if device not in _devices:
        from .. import _device

        platform = _device.platform(device)
        if platform == "other":
            _devices[device] = f"{device.type} tensors are never routed"
        elif platform == "rocm" or settings().anywhere:
            _devices[device] = None
        else:
            _devices[device] = f"{platform} is not an AMD GPU; enable(anywhere=True) routes it too"
    return _devices[device]


def leave(host: str, op: str, reason: str) -> None:
    """Count a call that is the host's by design."""
    _counts.counter(host, op, HOST, (reason,)).calls += 1


def decline(host: str, op: str, reason: str) -> None:
    """Count a call that no back end can serve, for a reason common to them all."""
    if settings().strict:
        raise _strict_error(host, op, [reason])
    leave(host, op, reason)


def choose(
    host: str, op: str, calls: Sequence[Any], rival: Rival = Rival.UNFUSED, order: tuple[str, ...] = ()
) -> Any:
    """The back end for the kernel calls that make up one host call, or None for the host's own code.

    ``order`` names back ends on the user's behalf, where the settings name none.
    """
    route = find(host, op, calls, rival, order)
    route.counter.calls += 1
    return route.backend


def find(
    host: str, op: str, calls: Sequence[Any], rival: Rival = Rival.UNFUSED, order: tuple[str, ...] = ()
) -> Route:
    """The vetted route that ``choose`` would take, without counting a call."""
    kinds = tuple([call.kind() for call in calls])
    objections: tuple[tuple[str, str], ...] = ()
    barred: dict[str, str] = {}
    while True:
        key = (host, kinds, rival, order, objections)
        if (route := _routes.get(key)) is None:
            route = _routes[key] = _first_candidate(host, op, kinds, rival, order, dict(objections))
        objection = route.backend and next(filter(None, map(route.backend.objection, calls)), None)
        if route.backend and not objection and not route.vetted:
            from . import _vetting

            verdicts = (_vetting.verdict(op, route.name, route.backend, kind, route.named) for kind in kinds)
            objection = next(filter(None, verdicts), None)
            route.vetted = not objection
            barred.update({route.name: objection} if objection else {})
        if not objection:
            if not route.compared:
                route.compared = True
                _ranks.compare(host, op, kinds, route.name, rival)
            route.barred = barred
            return route
        objections += ((route.name, objection),)


def _first_candidate(
    host: str,
    op: str,
    kinds: tuple[Any, ...],
    rival: Rival,
    order: tuple[str, ...],
    objections: dict[str, str],
) -> Route:
    named = settings().named.get(op, order)
    reasons: list[str] = []
    by_design = False
    for name in named or _table.DEFAULT_ORDER[op]:
        if name == HOST:
            by_design = True
            reasons.append(f"{HOST}: named in the settings")
            break
        backend = _table.load(op, name)
        against = (
            [objections[name]]
            if name in objections
            else [r for kind in kinds for r in backend.refusals(kind)]
        )
        if not against and not named:
            against = [reason for kind in kinds if (reason := backend.needs_naming(kind))]
        if not against and not named:
            against = [reason for kind in kinds if (reason := backend.no_gain(kind, rival))]
            by_design |= bool(against)
        if not against:
            return Route(name, backend, _counts.counter(host, op, name, tuple(reasons)), bool(named))
        reasons += [f"{name}: {reason}" for reason in dict.fromkeys(against)]
    if settings().strict and not by_design:
        raise _strict_error(host, op, reasons)
    return Route(HOST, None, _counts.counter(host, op, HOST, tuple(reasons)))


def _strict_error(host: str, op: str, reasons: Sequence[str]) -> RuntimeError:
    lines = "".join(f"\n  {reason}" for reason in reasons)
    return RuntimeError(f"rocm_accel is strict, and no back end can serve this {op} call ({host}):{lines}")

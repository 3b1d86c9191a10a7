"""The choice of back end. It is made once for each kind of call, and stands until the settings change."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rocm_accel import registry
from rocm_accel.registry import HOST_BACKEND
from rocm_accel.reporting.reasons import Code, Reason, no_gain, unavailable
from rocm_accel.routing import counts, ranks, tuning
from rocm_accel.routing.op import Baseline
from rocm_accel.settings import Settings, settings_without_enable
from rocm_accel.system.bounded_cache import BoundedCache

if TYPE_CHECKING:
    import torch

    from rocm_accel.libraries.tile import Tiles

#: Naming a back end, or a plan's choice of it, overrides these reasons.
OVERRIDABLE = (Code.NOT_BUILT, Code.OPT_IN, Code.NO_GAIN)
_TOO_SMALL = no_gain("the call is too small for a back end to gain")


class NoBackend(RuntimeError):
    def __init__(self, host: str, op: str, reasons: counts.Reasons) -> None:
        super().__init__(host, op, reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        host, op, _ = self.args
        lines = "".join(f"\n  {text}" for text in counts.as_texts(self.reasons))
        return f"rocm_accel is strict, and no back end can serve this {op} call ({host}):{lines}"


class Request(NamedTuple):
    host: str
    op: str
    #: There is one kind for each kernel call that the host's call takes.
    kinds: tuple[Any, ...]
    baseline: Baseline
    #: This is the size of the first call that asked, as a plan counts it.
    size: int


class Route:
    """Who runs a call, and why those ahead of it do not."""

    __slots__ = ("backend", "counter", "is_stable", "is_vetted", "name", "reasons", "request")

    def __init__(self, host: str, op: str, name: str, reasons: counts.Reasons, tiles: Tiles = ()) -> None:
        self.name, self.reasons = name, reasons
        #: This is None for the host's own code.
        self.backend: Any = None if name == HOST_BACKEND else registry.backend(op, name, tiles)
        self.counter = counts.counter(host, op, name, reasons)
        self.request: Request | None = None
        self.is_vetted = False
        #: Whether any call of the same shapes would come here too, so that a ``RouteCache`` may keep it.
        self.is_stable = False

    def count(self) -> Route:
        self.counter.calls += 1
        return self

    def reasons_against(self, name: str) -> list[Reason]:
        return [reason for about, reason in self.reasons if about == name]


class RouteCache(BoundedCache):
    """What has been worked out for calls that recur. It empties when the settings change.

    Small calls are bound by Python, so an adapter keeps one for each function that it wraps.
    """

    def __init__(self, most: int = 512) -> None:
        super().__init__(most)
        _caches[id(self)] = self


_caches: weakref.WeakValueDictionary[int, RouteCache] = weakref.WeakValueDictionary()
_settings: Settings | None = None
#: This differs whenever the settings do, so that compiled code can guard on it.
settings_token = ""
_plan: tuning.PlanInForce | None = None
#: Each request has the plan's choices for it, and a route for each choice and each set of refusals.
_routes = RouteCache()
_devices = RouteCache()


def configure(new: Settings | None) -> None:
    """Put settings in force. None selects the environment's, which the public functions then follow."""
    global _settings, _plan, settings_token
    _settings, settings_token = new, str(hash(repr(new)))
    _plan = tuning.PlanInForce(new.plan) if new and new.plan else None
    for cache in list(_caches.values()):
        cache.clear()


def settings() -> Settings:
    if (current := _settings) is None:
        configure(current := settings_without_enable())
    return current


def routes_so_far() -> list[Route]:
    """Return the routes that calls have taken since the settings changed, oldest first."""
    return [route for _, routes in _routes.values() for route in routes.values() if route.is_vetted]


def is_planned(host: str, op: str, device: torch.device, baseline: Baseline, size: int) -> bool:
    """Whether the plan gives some such call of this size to a back end."""
    return _plan is not None and _plan.takes_any(host, op, device, baseline, size)


def why_unrouted(device: torch.device) -> Reason | None:
    """Say why a host's tensors on this device are not ours to route, or return None if they are."""
    if device not in _devices:
        from rocm_accel.system import devices

        platform = devices.platform(device)
        if platform == "other":
            _devices[device] = unavailable(f"{device.type} tensors are never routed")
        elif platform == "rocm" or settings().anywhere:
            _devices[device] = None
        else:
            _devices[device] = unavailable(
                f"{platform} is not an AMD GPU;", "enable(anywhere=True) routes it too"
            )
    return _devices[device]


def leave(host: str, op: str, why: str | Reason, remedy: str = "", *, is_stable: bool = False) -> Route:
    """Count a call that is the host's by design. ``strict`` never raises for it.

    Its device is not routed, there is nothing to gain, the user chose another implementation, or the model's
    own code is no call of the op. Any other call goes to ``leave_or_raise``, whatever its op.
    """
    if isinstance(why, Reason):
        return _host_route(host, op, *why, is_stable).count()
    return _host_route(host, op, Code.NO_GAIN, why, remedy, is_stable).count()


def leave_or_raise(host: str, op: str, text: str, remedy: str = "") -> Route:
    """Count a call that no back end can serve, for a reason common to them all. ``strict`` raises."""
    route = _host_route(host, op, Code.UNSUPPORTED, text, remedy, False)
    if settings().strict:
        raise NoBackend(host, op, route.reasons)
    return route.count()


@functools.cache
def _host_route(host: str, op: str, code: Code, text: str, remedy: str, is_stable: bool) -> Route:
    route = Route(host, op, HOST_BACKEND, ((None, Reason(code, text, remedy)),))
    route.is_stable = is_stable
    return route


def choose(
    host: str,
    op: str,
    calls: Sequence[Any],
    baseline: Baseline = Baseline.UNFUSED,
    order: tuple[str, ...] = (),
) -> Route:
    """Route and count one call of a host, which is made up of these kernel calls.

    ``order`` names back ends on the user's behalf, where the settings name none.
    """
    return find(host, op, calls, baseline, order).count()


def find(
    host: str,
    op: str,
    calls: Sequence[Any],
    baseline: Baseline = Baseline.UNFUSED,
    order: tuple[str, ...] = (),
    only: Callable[[Any], bool] | None = None,
) -> Route:
    """Return the vetted route that ``choose`` would take, without counting a call.

    If the back end whose turn has come fails the test ``only``, its route is returned with no further check.
    """
    kinds = tuple([call.kind() for call in calls])
    named = (_settings or settings()).named.get(op, order)
    known: Any = _routes.get(key := (host, op, kinds, baseline, order))
    if known is None:
        known = _routes[key] = _choices(host, op, kinds, baseline), {}
    choices, routes = known
    planned = tuning.nearest(choices, max([call.size() for call in calls])) if choices else None
    turned_away: tuple[tuple[str, Reason], ...] = ()
    is_stable = True
    while True:
        if (route := routes.get((planned, turned_away))) is None:
            request = Request(host, op, kinds, baseline, max(call.size() for call in calls))
            route = routes[planned, turned_away] = _first_candidate(
                request, named, planned, dict(turned_away)
            )
            route.is_stable = is_stable
        if only and not only(route.backend):
            return route
        reason = route.backend and next(filter(None, map(route.backend.check_call, calls)), None)
        if not reason and not route.is_vetted:
            reason = _vet(route, bool(named), planned)
        if not reason:
            return route
        # A failure lasts. A limit on lengths, or graph capture, may not hold for the next call.
        is_stable &= reason.code is not Code.UNSUPPORTED
        turned_away += ((route.name, reason),)


def _choices(host: str, op: str, kinds: tuple[Any, ...], baseline: Baseline) -> Sequence[Any]:
    return _plan.choices_for(host, op, kinds, baseline) if _plan else ()


def first_candidate(request: Request) -> Route:
    """Return the route that the request would take, without trying any kernel."""
    host, op, kinds, baseline, size = request
    planned = tuning.nearest(_choices(host, op, kinds, baseline), size)
    return _first_candidate(request, settings().named.get(op, ()), planned, {})


def bar(route: Route, failure: Reason) -> None:
    """A vetted back end has failed in use, so its kind of call is routed anew."""
    from rocm_accel.routing import vetting

    assert route.request is not None
    _routes.clear()
    for kind in route.request.kinds:
        vetting.bar(route.request.op, route.name, kind, failure)


def _vet(route: Route, is_named: bool, planned: str | None) -> Reason | None:
    from rocm_accel.routing import vetting

    assert route.request is not None
    host, op, kinds, baseline, _ = route.request
    for kind in kinds if route.backend else ():
        if reason := vetting.verdict(op, route.name, kind, is_named, settings(), route.backend.tiles):
            return reason
    route.is_vetted = True
    ranks.compare(host, op, kinds, route.name, baseline, planned)
    return None


def _first_candidate(
    request: Request, named: tuple[str, ...], planned: str | None, turned_away: dict[str, Reason]
) -> Route:
    host, op, kinds, baseline, _ = request
    reasons: list[tuple[str | None, Reason]] = []
    last_resort: Any = None

    def route_to(name: str) -> Route:
        if tiles := _plan.tiles_for(op, name, kinds[0]) if _plan else ():
            reasons.append(("plan", Reason(Code.CHOSEN, "its tiles are used")))
        route = Route(host, op, name, tuple(reasons), tiles)
        route.request = request
        return route

    if _plan and not named:
        choice = (
            f"{planned} was the fastest at about this size" if planned else "it has no choice for this call"
        )
        reasons.append(("plan", Reason(Code.CHOSEN, choice)))
    for name in named or dict.fromkeys(filter(None, (planned, *registry.op(op).default_order()))):
        is_chosen = bool(named) or name == planned
        if name == HOST_BACKEND:
            if named:
                reasons.append((HOST_BACKEND, Reason(Code.CHOSEN, "named in the settings")))
            return route_to(HOST_BACKEND)
        if baseline is Baseline.SMALL and not is_chosen:
            reasons.append((None, _TOO_SMALL))
            return route_to(HOST_BACKEND)
        if name in turned_away:
            against = [turned_away[name]]
        else:
            against = refusals(registry.backend(op, name), kinds, baseline, is_chosen)
        if not against and not is_chosen:
            against = [*filter(None, map(registry.backend(op, name).why_last, kinds))][:1]
            last_resort = last_resort or (against and (name, against[0]))
        if not against:
            return route_to(name)
        reasons += [(name, reason) for reason in against]
    if last_resort:
        reasons.remove(last_resort)
        return route_to(last_resort[0])
    if settings().strict and not any(reason.code is Code.NO_GAIN for _, reason in reasons):
        raise NoBackend(host, op, tuple(reasons))
    return route_to(HOST_BACKEND)


def refusals(backend: Any, kinds: Sequence[Any], baseline: Baseline, is_chosen: bool) -> list[Reason]:
    """Return the back end's firm reasons, or else those that choosing it would override."""
    reasons = list(dict.fromkeys(reason for kind in kinds for reason in backend.refusals(kind, baseline)))
    firm = [reason for reason in reasons if reason.code not in OVERRIDABLE]
    if firm or is_chosen:
        return firm
    return [reason for reason in reasons if reason.code is not Code.NO_GAIN] or reasons

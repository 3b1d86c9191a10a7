"""``NVTE_USE_AITER_ROPE``, which the users of ROCm's Transformer Engine already set, also under Megatron."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from rocm_accel.adapters.guards import route_to_host
from rocm_accel.libraries.aiter import installation
from rocm_accel.ops.rope.call import RopeCall
from rocm_accel.reporting.reasons import Code
from rocm_accel.routing import router
from rocm_accel.routing.router import Route
from rocm_accel.settings import TE_SWITCH
from rocm_accel.system import devices

_ORDER = ("aiter", "triton")
#: Looking for AITER reads files, so it is not repeated under the settings with which it was last found.
_checked_under: object = None


def order_for(host: str, first: Tensor, *others: Tensor | None) -> tuple[str, ...] | Route:
    """Return the back ends that the switch names, if any, or else the route to the host's own code."""
    if route := route_to_host(host, "rope", (first, *others)):
        return route
    settings = router.settings()
    if settings.te_switch is None:
        return ()
    if devices.platform(first.device) == "cuda":
        if host in settings.hosts:
            return ()
        return router.leave(host, "rope", f"{TE_SWITCH} has no effect on CUDA", is_stable=True)
    if not settings.te_switch:
        return router.leave(host, "rope", f"{TE_SWITCH} is off", is_stable=True)
    return () if "rope" in settings.named else _ORDER


def require_aiter(host: str, calls: Sequence[RopeCall]) -> None:
    """Raise if AITER is missing or broken. A call that it merely does not take goes on to our kernel."""
    global _checked_under
    device = calls[0].first.device
    if devices.platform(device) != "rocm":
        return
    cause = None if _checked_under is router.settings() else installation.why_unusable()
    if not cause and not devices.is_capturing(device):
        reasons = router.find(host, "rope", calls, order=_ORDER).reasons_against("aiter")
        cause = next((r for r in reasons if r.code in (Code.LOAD_FAILED, Code.FAILED)), None)
    if cause:
        raise RuntimeError(f"{TE_SWITCH} is on, but AITER cannot be used: {cause}")
    _checked_under = router.settings()

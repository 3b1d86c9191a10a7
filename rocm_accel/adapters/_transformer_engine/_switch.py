"""``NVTE_USE_AITER_ROPE``, which the users of ROCm's fork already set."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ... import _device
from ..._rope_call import RopeCall
from ..._settings import TE_SWITCH
from ...backends import _aiter_install
from ...routing import _router
from ._modules import HOST

_ORDER = ("aiter", "triton")
#: The settings under which AITER was found. Looking for it reads files.
_checked_under: object = None


def order_on(device: torch.device) -> tuple[str, ...] | None:
    """The back ends that the switch names, if any; or None after counting why the call stays TE's."""
    settings = _router.settings()
    if settings.te_switch is None:
        return ()
    if _device.platform(device) == "cuda":
        if HOST in settings.hosts:
            return ()
        _router.leave(HOST, "rope", f"{TE_SWITCH} has no effect on CUDA")
        return None
    if not settings.te_switch:
        _router.leave(HOST, "rope", f"{TE_SWITCH} is off")
        return None
    return () if "rope" in settings.named else _ORDER


def require_aiter(calls: Sequence[RopeCall]) -> None:
    """A form that AITER lacks moves on to our kernel. An AITER that is missing or broken is an error."""
    global _checked_under
    device = calls[0].tensors[0].device
    if _device.platform(device) != "rocm":
        return
    cause = None if _checked_under is _router.settings() else _aiter_install.why_unusable()
    if not cause and not _device.is_capturing(device):
        cause = _router.find(HOST, "rope", calls, order=_ORDER).barred.get("aiter")
    if cause:
        raise RuntimeError(f"{TE_SWITCH} is on, but AITER cannot be used: {cause}")
    _checked_under = _router.settings()

"""Which kernel takes a call. Each reason for a fallback is logged once, at the level INFO."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rocm_accel import devices
from rocm_accel.routing.backend import Backend, Unusable

_logger = logging.getLogger(__name__)
_backends: dict[str, tuple[Backend[Any, Any], ...]] = {}


class Settings(NamedTuple):
    #: By op, the kernels that the user has asked for. They serve calls of any size.
    named: Mapping[str, object]


def use(op: str, *backends: Backend[Any, Any]) -> None:
    """Have the first of these that can take a call serve it."""
    _backends[op] = backends


def settings() -> Settings:
    return Settings(_backends)


def is_planned(host: str, op: str, device: torch.device, size: int) -> bool:
    """Whether measurements say that a call of this size gains. None are kept."""
    return False


def why_unrouted(device: torch.device) -> str | None:
    return None if devices.platform(device) == "rocm" else f"the tensors are on {device}, not on an AMD GPU"


@functools.lru_cache(maxsize=256)
def leave(host: str, op: str, reason: str) -> None:
    """Note a call that is not meant for these kernels."""
    _logger.info("This %s call stays with the code of %s: %s", op, host, reason)


def decline(host: str, op: str, reason: str) -> None:
    """Note a call that these kernels cannot serve."""
    leave(host, op, reason)


def choose(host: str, op: str, calls: Sequence[Any], rival: object = None, order: object = None) -> Any:
    """The kernel for all of these calls, or None. The user has opted in, so no rival is weighed."""
    reasons = []
    for backend in _backends[op]:
        objections = (_why_refused(backend, call.kind()) or backend.objection(call) for call in calls)
        if (reason := next(filter(None, objections), None)) is None:
            return backend
        reasons.append(f"{type(backend).__name__}: {reason}")
    decline(host, op, "; ".join(reasons))
    return None


@functools.cache
def _why_refused(backend: Backend[Any, Any], kind: object) -> str | None:
    if reasons := backend.refusals(kind):
        return ", ".join(reasons)
    try:
        backend.prepare(kind)
    except Unusable as error:
        return str(error)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        # Importing a kernel library probes the GPU and can compile, so it fails in many ways.
        reason = f"it did not load ({type(error).__name__}: {error})"
        _logger.warning("%s is not used: %s", type(backend).__name__, reason)
        return reason
    return None

"""A back end's first call of each kind is a small trial against float64."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Hashable
from typing import Any

from rocm_accel import devices
from rocm_accel.child_process import summary
from rocm_accel.routing import trials, verify_failures
from rocm_accel.routing.backend import Backend, Unusable
from rocm_accel.routing.tolerance import WrongResult
from rocm_accel.settings import Settings
from rocm_accel.threads import on_fresh_thread

FAILED = "failed vetting: "

_lock = threading.Lock()
_verdicts: dict[Hashable, str | None] = {}
_warned: set[tuple[str, str]] = set()


def verdict(
    op: str, name: str, backend: Backend[Any, Any], kind: Any, named: bool, settings: Settings
) -> str | None:
    """Why the back end cannot have this kind of call, or None if it passed. Only a named one may build."""
    with _lock:
        # A pass holds for good. A failure may have been for want of a build.
        if (backend, kind) in _verdicts:
            return None
        if (backend, kind, named) not in _verdicts:
            if devices.is_capturing(kind.device):
                return "not vetted yet, and vetting cannot run during graph capture"
            failure = verify_failures.why_barred(op, name, kind) if settings.heeds_bars else None
            failure = failure or _try(op, name, backend, kind, named, settings.disposable)
            _verdicts[(backend, kind, named) if failure else (backend, kind)] = failure
        failure = _verdicts.get((backend, kind, named))
    if failure and (named or failure.startswith(FAILED)) and (op, name) not in _warned:
        _warned.add((op, name))
        message = f"rocm_accel: the {op} back end {name!r} is barred from this kind of call: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return failure


def _try(op: str, name: str, backend: Backend[Any, Any], kind: Any, named: bool, here: bool) -> str | None:
    hazard = backend.hazard(kind)
    if hazard is not None and not here:
        from rocm_accel.routing import child_trial

        if failure := child_trial.why_failed(op, name, backend, kind, may_build=named):
            return failure
    elif hazard is not None and hazard.guard is not None:
        hazard.guard(False)
    try:
        on_fresh_thread(lambda: trials.run(op, backend, kind))
    except Unusable as error:
        return str(error)
    except WrongResult as error:
        return f"{FAILED}{error}"
    except Exception as error:
        if trials.is_out_of_memory(error):
            raise
        return f"{FAILED}{summary(error)}"
    return None

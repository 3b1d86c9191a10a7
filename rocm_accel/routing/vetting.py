"""Before a back end's first call of each kind, it runs a trial against float64."""

from __future__ import annotations

import threading
import warnings
from typing import Any

from rocm_accel import registry
from rocm_accel.libraries.tile import Tiles
from rocm_accel.reporting.reasons import Code, Reason, Unusable, unsupported
from rocm_accel.routing import child_trial, samples, verdicts
from rocm_accel.routing.tolerance import Truncated, WrongResult
from rocm_accel.settings import Settings
from rocm_accel.system import devices
from rocm_accel.system.errors import is_out_of_memory, summary
from rocm_accel.system.threads import on_fresh_thread

_lock = threading.Lock()
_warned: set[tuple[str, str]] = set()


def verdict(
    op: str, name: str, kind: Any, is_named: bool, settings: Settings, tiles: Tiles = ()
) -> Reason | None:
    """Says why the back end cannot have this kind of call, if it cannot. Only a named one may build."""
    backend, known = registry.backend(op, name, tiles), verdicts.in_process
    # A pass holds for good. A failure may have been for want of a build.
    passed, failed = (backend, kind), (backend, kind, is_named)
    with _lock:
        if passed in known:
            return None
        if failed not in known:
            if devices.is_stream_capturing(kind.device):
                return unsupported("not vetted yet, and vetting cannot run during graph capture")
            failure = verdicts.why_verify_failed(op, name, kind) if settings.heeds_verify else None
            failure = failure or _try(op, name, kind, is_named, settings.disposable, tiles)
            if failure and tiles and not failure.remedy:
                failure = failure._replace(remedy="try without the plan's tiles")
            known[failed if failure else passed] = failure
        failure = known.get(failed)
    if failure:
        warn_once(op, name, failure)
    return failure


def bar(op: str, name: str, kind: Any, failure: Reason) -> None:
    """Withdraws the pass of a back end with a hazard, here and for later processes."""
    backend = registry.backend(op, name)
    with _lock:
        verdicts.in_process.pop((backend, kind), None)
        verdicts.in_process.update({(backend, kind, is_named): failure for is_named in (False, True)})
    child_trial.store_failure(op, name, kind, failure)
    warn_once(op, name, failure)


def warn_once(op: str, name: str, failure: Reason) -> None:
    if (op, name) not in _warned:
        _warned.add((op, name))
        message = f"rocm_accel: the {op} back end {name!r} is barred from this kind of call: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _try(op: str, name: str, kind: Any, may_build: bool, is_disposable: bool, tiles: Tiles) -> Reason | None:
    hazard = registry.backend(op, name).hazard(kind)
    if hazard is not None and not is_disposable:
        if failure := child_trial.why_failed(op, name, kind, may_build):
            return failure
    elif hazard is not None and hazard.guard is not None:
        hazard.guard(False)
    try:
        on_fresh_thread(lambda: samples.run_trial(op, name, kind, tiles))
    except Unusable as error:
        return error.reason
    except WrongResult as error:
        remedy = registry.backend(op, name).truncation_remedy if isinstance(error, Truncated) else ""
        return Reason(Code.FAILED, f"failed vetting: {error}", remedy)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Reason(Code.FAILED, f"failed vetting: {summary(error)}")
    return None

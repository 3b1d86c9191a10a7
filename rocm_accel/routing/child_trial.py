"""Trying code that can abort, hang or compile in a child process first, with a time limit."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

import torch

from rocm_accel import registry
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.reporting.reasons import Code, Reason, Unusable
from rocm_accel.routing import samples, verdicts
from rocm_accel.routing.tolerance import WrongResult
from rocm_accel.settings import BUILD_VARIABLE, build_seconds
from rocm_accel.system import devices
from rocm_accel.system.child_process import GRACE_SECONDS, Child, ChildFailed
from rocm_accel.system.errors import is_out_of_memory
from rocm_accel.version import __version__

_TRIAL_SECONDS = 300.0


def why_failed(op: str, name: str, kind: Any, may_build: bool) -> Reason | None:
    backend = registry.backend(op, name)
    hazard = backend.hazard(kind)
    may_build = may_build and hazard.guard is not None
    seconds = build_seconds() if may_build else _TRIAL_SECONDS
    # What failed for want of a build, or of time, may pass with it.
    conditions = f"failed in {seconds} s, {'with' if may_build else 'without'} leave to build"

    def key(outcome: str) -> list[str]:
        # The hazard is asked for each time, because a build, ours or another rank's, changes the answer.
        return _key(op, name, kind, backend.hazard(kind) or hazard, outcome)

    def stored() -> tuple[bool, Reason | None]:
        passed = verdicts.read_trial(key("passed"))
        return passed if passed[0] else verdicts.read_trial(key(conditions))

    is_known, failure = stored()
    if not is_known:
        if may_build:
            message = f"trying the {op} back end {name!r}, which builds what it lacks"
            print(f"rocm_accel: {message} (for at most {seconds:.0f} s)", file=sys.stderr, flush=True)
        with verdicts.one_trial_at_a_time(seconds + 2 * GRACE_SECONDS):
            is_known, failure = stored()
            if not is_known:
                failure = _run_child((op, name, kind, hazard, may_build), hazard, seconds)
                verdicts.write_trial(key(conditions if failure else "passed"), failure)
    if failure is None:
        return None
    remembered = "(remembered for an hour, in the cache's rocm_accel/verdicts)"
    return failure._replace(remedy=f"{failure.remedy or 'try again after a repair'} {remembered}")


def store_failure(op: str, name: str, kind: Any, failure: Reason) -> None:
    """A back end that passed its trial has failed in use. Other processes now take that as its outcome."""
    verdicts.write_trial(_key(op, name, kind, registry.backend(op, name).hazard(kind), "passed"), failure)


def _key(op: str, name: str, kind: Any, hazard: Hazard, outcome: str) -> list[str]:
    machine = (devices.architecture(kind.device), torch.__version__, str(torch.version.hip), __version__)
    return [op, name, *machine, *hazard.identity, outcome]


def _run_child(request: tuple[object, ...], hazard: Hazard, seconds: float) -> Reason | None:
    try:
        with Child() as child:
            return child.call(seconds, _try_here, *request)
    except ChildFailed as failure:
        if failure.how == "hung":
            text = f"a trial in a child process did not finish in {seconds:.0f} s"
            return Reason(Code.FAILED, text, f"{BUILD_VARIABLE} gives a build longer" if hazard.guard else "")
        if failure.how == "ended":
            text = f"it ended a trial's child process ({failure.detail})"
            return Reason(Code.FAILED, text, "reinstall or rebuild it")
        if is_out_of_memory(failure):
            message = f"rocm_accel: out of memory while trying {hazard.package} in a child process"
            raise torch.OutOfMemoryError(message) from None
        text = f"it raised {failure.detail} in a trial's child process"
        return Reason(Code.FAILED, text, "check its installation")


def _try_here(op: str, name: str, kind: Any, hazard: Hazard, may_build: bool) -> Reason | None:
    """Runs in the child, and says why the back end is not safe to load, if it is not."""
    if getattr(kind, "determinism", "off") != "off":
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        if hazard.guard is not None:
            hazard.guard(may_build)
        if hazard.runs_kernels:
            # The parent judges the numbers, for each kind of call. Here they only have to arrive.
            with contextlib.suppress(WrongResult):
                samples.run_trial(op, name, kind)
        else:
            importlib.import_module(hazard.package)
    except Unusable as error:
        return error.reason
    return None

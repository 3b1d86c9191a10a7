"""Trying code that can abort, hang or compile in a child process first, with a time limit."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

import torch

from rocm_accel import __version__, devices, registry, settings
from rocm_accel.child_process import GRACE_SECONDS, Child, ChildFailed
from rocm_accel.routing import trials, verdict_cache
from rocm_accel.routing.backend import Backend, Hazard, Unusable
from rocm_accel.routing.tolerance import WrongResult
from rocm_accel.routing.verdict_cache import Verdict

_TRIAL_SECONDS = 300.0


def why_failed(op: str, name: str, backend: Backend[Any, Any], kind: Any, may_build: bool) -> str | None:
    if (hazard := backend.hazard(kind)) is None:
        return None
    may_build = may_build and hazard.guard is not None
    seconds = settings.build_seconds() if may_build else _TRIAL_SECONDS

    def key() -> list[str]:
        # Asked again each time, because a build, ours or another rank's, changes the answer.
        identity = (backend.hazard(kind) or hazard).identity
        machine = (devices.architecture(kind.device), torch.__version__, str(torch.version.hip), __version__)
        return [op, name, *machine, *identity]

    # What failed for want of a build, or of time, may pass with it.
    conditions = f"failed in {seconds} s, {'with' if may_build else 'without'} leave to build"

    def cached() -> Verdict | None:
        return verdict_cache.read([*key(), "passed"]) or verdict_cache.read([*key(), conditions])

    if (verdict := cached()) is None:
        if may_build:
            message = (
                f"trying the {op} back end {name!r}, which builds what it lacks (for at most {seconds:.0f} s)"
            )
            print(f"rocm_accel: {message}", file=sys.stderr, flush=True)
        with verdict_cache.one_trial_at_a_time(seconds + 2 * GRACE_SECONDS):
            if (verdict := cached()) is None:
                verdict = Verdict(_run_child((op, name, kind, hazard, may_build), hazard, seconds))
                verdict_cache.write([*key(), conditions if verdict.failure else "passed"], verdict)
    return (
        verdict.failure and f"{verdict.failure} (remembered for an hour, in the cache's rocm_accel/verdicts)"
    )


def _run_child(request: tuple[object, ...], hazard: Hazard, seconds: float) -> str | None:
    try:
        with Child() as child:
            return child.call(seconds, _try_here, *request)
    except ChildFailed as failure:
        if failure.how == "hung":
            remedy = f"; {settings.BUILD_VARIABLE} gives a build longer" if hazard.guard else ""
            return f"a trial in a child process did not finish in {seconds:.0f} s{remedy}"
        if failure.how == "ended":
            return f"it ended a trial's child process ({failure.detail}): reinstall or rebuild it"
        if trials.is_out_of_memory(failure):
            message = f"rocm_accel: out of memory while trying {hazard.package} in a child process"
            raise torch.OutOfMemoryError(message) from None
        return f"it raised {failure.detail} in a trial's child process: check its installation"


def _try_here(op: str, name: str, kind: Any, hazard: Hazard, may_build: bool) -> str | None:
    """The child's side: why the back end is not safe to load, if it is not."""
    if getattr(kind, "determinism", "off") != "off":
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        if hazard.guard is not None:
            hazard.guard(may_build)
        if hazard.runs_kernels:
            # The parent judges the numbers, for each kind of call. Here they only have to arrive.
            with contextlib.suppress(WrongResult):
                trials.run(op, registry.load(op, name), kind)
        else:
            importlib.import_module(hazard.package)
    except Unusable as error:
        return str(error)
    return None

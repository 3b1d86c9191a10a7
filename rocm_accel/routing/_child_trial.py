"""Trying code that can abort, hang or compile in a child process first, with a time limit."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from .. import __version__, _device
from ..backends._base import Backend, Hazard
from . import _verdict_cache
from ._verdict_cache import Verdict

_TRIAL_SECONDS = 300.0
_BUILD_SECONDS = 3600.0
_BUILD_VARIABLE = "ROCM_ACCEL_BUILD_TIMEOUT"
GRACE_SECONDS = 5.0
#: The exit code for a child that found no GPU memory left, which says nothing about the back end.
OUT_OF_MEMORY = 75


def why_failed(op: str, name: str, backend: Backend[Any, Any], kind: Any, may_build: bool) -> str | None:
    if (hazard := backend.hazard(kind)) is None:
        return None
    may_build = may_build and hazard.guard is not None
    seconds = _build_seconds() if may_build else _TRIAL_SECONDS

    def key() -> list[str]:
        # Asked again each time, because a build, ours or another rank's, changes the answer.
        identity = (backend.hazard(kind) or hazard).identity
        machine = (_device.architecture(kind.device), torch.__version__, str(torch.version.hip), __version__)
        return [op, name, *machine, *identity]

    # What failed for want of a build, or of time, may pass with it.
    conditions = f"failed in {seconds} s, {'with' if may_build else 'without'} leave to build"

    def cached() -> Verdict | None:
        return _verdict_cache.read([*key(), "passed"]) or _verdict_cache.read([*key(), conditions])

    if (verdict := cached()) is None:
        if may_build:
            message = (
                f"trying the {op} back end {name!r}, which builds what it lacks (for at most {seconds:.0f} s)"
            )
            print(f"rocm_accel: {message}", file=sys.stderr, flush=True)
        with _verdict_cache.one_trial_at_a_time(seconds + 2 * GRACE_SECONDS):
            if (verdict := cached()) is None:
                verdict = Verdict(_run_child((op, name, kind, hazard, may_build), hazard, seconds))
                _verdict_cache.write([*key(), conditions if verdict.failure else "passed"], verdict)
    return (
        verdict.failure and f"{verdict.failure} (remembered for an hour, in the cache's rocm_accel/verdicts)"
    )


def _build_seconds() -> float:
    text = os.environ.get(_BUILD_VARIABLE, "").strip(" '\"\r")
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or _BUILD_SECONDS)) < math.inf:
            return seconds
    raise ValueError(f"{_BUILD_VARIABLE}={text!r} is not a positive number of seconds")


def _run_child(request: object, hazard: Hazard, seconds: float) -> str | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ROCM_ACCEL")}
    environment["PYTHONPATH"] = os.pathsep.join(
        [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    )
    with tempfile.TemporaryDirectory(prefix="rocm_accel-") as scratch:
        log, answer = Path(scratch, "log"), Path(scratch, "answer")
        Path(scratch, "request").write_bytes(pickle.dumps(request))
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}._child", scratch],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
        try:
            code = child.wait(seconds)
        except subprocess.TimeoutExpired:
            remedy = f"; {_BUILD_VARIABLE} gives a build longer" if hazard.guard else ""
            return f"a trial in a child process did not finish in {seconds:.0f} s{remedy}"
        finally:
            _stop(child)
        if code == OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(
                f"rocm_accel: out of memory while trying {hazard.package} in a child process"
            )
        if code == 0 and answer.exists():
            return answer.read_text(encoding="utf-8") or None
        last_words = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])[:200]
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return f"it ended a trial's child process ({how}: {last_words}): reinstall or rebuild it"


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Politely at first, so that a builder gives up its lock. The signals reach its compilers too."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        if child.poll() is None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal_number)
                child.wait(GRACE_SECONDS)

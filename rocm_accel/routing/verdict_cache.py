"""The verdicts of child trials, on disk. A cache that is damaged or cannot be written costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from rocm_accel.files import cache_folder, write_atomically

_FORMAT_VERSION = 1
#: Long enough for every rank of a job to share a failure, short enough to notice a repair.
_FAILURE_SECONDS = 3600
_MAX_BYTES = 2**20


class Verdict(NamedTuple):
    failure: str | None


def folder() -> Path:
    return cache_folder() / "verdicts"


def read(key: Sequence[str]) -> Verdict | None:
    try:
        with _path(key).open("rb") as file:
            entry = json.loads(file.read(_MAX_BYTES))
        failure = entry["failure"]
        if entry["format_version"] != _FORMAT_VERSION or entry["key"] != list(key):
            return None
        if failure is None or (isinstance(failure, str) and time.time() - entry["time"] < _FAILURE_SECONDS):
            return Verdict(failure)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    return None


def write(key: Sequence[str], verdict: Verdict) -> None:
    entry = {
        "format_version": _FORMAT_VERSION,
        "key": list(key),
        "failure": verdict.failure,
        "time": time.time(),
    }
    with contextlib.suppress(OSError):
        write_atomically(_path(key), json.dumps(entry, indent=2))


@contextlib.contextmanager
def one_trial_at_a_time(seconds: float) -> Iterator[None]:
    """The system frees this lock when its holder dies. Without it, the worst case is a repeated trial."""
    lock = filelock.FileLock(folder() / "trials.lock")
    with contextlib.suppress(OSError, NotImplementedError):
        folder().mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=seconds)
    try:
        yield
    finally:
        lock.release()


def _path(key: Sequence[str]) -> Path:
    return folder() / f"{hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()[:32]}.json"

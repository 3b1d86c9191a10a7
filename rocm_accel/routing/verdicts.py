"""What is known about whether a back end is right, in this process and on disk.

On disk lie the failures that ``rocm-accel verify`` found, and the outcomes of trials in child processes.
A damaged file reads as empty.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from rocm_accel import registry
from rocm_accel.reporting.reasons import Code, Reason
from rocm_accel.routing.machine import describe
from rocm_accel.system.files import cache_folder, write_atomically

_FORMAT_VERSION = 1
_VERIFY, _TRIALS = "bars", "verdicts"
#: The first release hashed its version into the name of the file of failures. They outlive an upgrade only
#: if every release hashes that same word.
_VERIFY_SALT = "0.1.0"
#: In an hour every rank of a job can share a failed trial, and a repair is still noticed soon.
_FAILURE_SECONDS = 3600
Machine = Mapping[str, str | None]

#: Vetting's verdicts last for the life of this process. None is a pass.
in_process: dict[Hashable, Reason | None] = {}


def failure_name(op: str, backend: str, kind: Any) -> str:
    description = registry.op(op)
    return f"{op} on {backend}: {description.as_text(description.words_of([kind]))}"


def why_verify_failed(op: str, backend: str, kind: Any) -> Reason | None:
    if not (cache_folder() / _VERIFY).is_dir():
        return None
    failure = verify_failures(describe(kind.device)).get(failure_name(op, backend, kind))
    return Reason(Code.FAILED, f"failed rocm-accel verify on this machine: {failure}") if failure else None


def verify_failures(machine: Machine) -> dict[str, str]:
    """Gives the failures on this GPU with these libraries, by ``failure_name``."""
    failures = _load(verify_path(machine)).get("bars")
    return {name: str(why) for name, why in failures.items()} if isinstance(failures, dict) else {}


def update_verify_failures(machine: Machine, outcomes: Mapping[str, str | None]) -> None:
    """An outcome of None clears an earlier failure."""
    before = verify_failures(machine)
    after = {name: failure for name, failure in {**before, **outcomes}.items() if failure}
    if after != before:
        _save(verify_path(machine), machine=machine, bars=after)


def verify_path(machine: Machine) -> Path:
    return _path(_VERIFY, [_VERIFY_SALT, machine])


def read_trial(key: Sequence[str]) -> tuple[bool, Reason | None]:
    """Says whether a child trial's outcome is known, and gives its failure if it had one."""
    entry = _load(_path(_TRIALS, list(key)))
    if entry.get("key") == list(key):
        with contextlib.suppress(KeyError, TypeError):
            if entry["failure"] is None:
                return True, None
            if time.time() - entry["time"] < _FAILURE_SECONDS:
                code = Code[entry.get("code", "FAILED")]
                return True, Reason(code, str(entry["failure"]), str(entry.get("remedy", "")))
    return False, None


def write_trial(key: Sequence[str], failure: Reason | None) -> None:
    details = {"code": failure.code.name, "remedy": failure.remedy} if failure else {}
    # Without the file, the trial is only repeated.
    with contextlib.suppress(OSError):
        text = failure and failure.text
        _save(_path(_TRIALS, list(key)), key=list(key), failure=text, time=time.time(), **details)


def trials_folder() -> Path:
    return cache_folder() / _TRIALS


@contextlib.contextmanager
def one_trial_at_a_time(seconds: float) -> Iterator[None]:
    """The system frees this lock when its holder dies. Without it, the worst case is a repeated trial."""
    lock = filelock.FileLock(trials_folder() / "trials.lock")
    with contextlib.suppress(OSError, NotImplementedError):
        trials_folder().mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=seconds)
    try:
        yield
    finally:
        lock.release()


def _path(folder: str, key: object) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_folder() / folder / f"{digest[:32]}.json"


def _load(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) and data.get("format_version") == _FORMAT_VERSION else {}


def _save(path: Path, **fields: object) -> None:
    write_atomically(path, json.dumps({"format_version": _FORMAT_VERSION, **fields}, indent=2))

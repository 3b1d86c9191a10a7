"""The kinds of call that a back end has failed in ``rocm-accel verify``, on this GPU with these versions."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rocm_accel import __version__
from rocm_accel.files import cache_folder, write_atomically
from rocm_accel.routing import traits as routing_traits
from rocm_accel.routing.machine import describe

_FORMAT_VERSION = 1
FAILED = "failed rocm-accel verify on this machine: "
Machine = Mapping[str, str | None]


def name_of(op: str, backend: str, traits: routing_traits.Traits) -> str:
    return f"{op} on {backend}: {routing_traits.as_text(op, traits)}"


def why_barred(op: str, backend: str, kind: Any) -> str | None:
    if not _folder().is_dir():
        return None
    failure = read(describe(kind.device)).get(name_of(op, backend, routing_traits.of(op, kind)))
    return failure and FAILED + failure


def read(machine: Machine) -> dict[str, str]:
    """Each failure by its name. A damaged file bars nothing, and the next ``verify`` replaces it."""
    try:
        data = json.loads(path_for(machine).read_bytes())
        return {
            name: str(why) for name, why in data["bars"].items() if data["format_version"] == _FORMAT_VERSION
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def update(machine: Machine, outcomes: Mapping[str, str | None]) -> None:
    """A failure sets a bar, and None lifts one."""
    before = read(machine)
    after = {name: failure for name, failure in {**before, **outcomes}.items() if failure}
    if after != before:
        data = {"format_version": _FORMAT_VERSION, "machine": machine, "bars": after}
        write_atomically(path_for(machine), json.dumps(data, indent=2))


def path_for(machine: Machine) -> Path:
    key = json.dumps([__version__, machine], sort_keys=True)
    return _folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _folder() -> Path:
    return cache_folder() / "bars"

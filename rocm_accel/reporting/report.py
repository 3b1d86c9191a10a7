"""The report: its data and its file."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rocm_accel.reporting.text import format_report
from rocm_accel.system.files import is_stream, write_atomically

FORMAT_VERSION = 1
_STARTED = time.time()


class HostStatus(NamedTuple):
    state: Literal["absent", "waiting", "patched", "unsupported", "off"]
    version: str | None = None
    reason: str | None = None
    notes: tuple[str, ...] = ()


class RouteCount(NamedTuple):
    host: str
    op: str
    backend: str
    calls: int
    reasons: tuple[str, ...]


class Report:
    """A snapshot of what ran and why, made by ``report()``. It prints as text."""

    def __init__(
        self,
        hosts: Mapping[str, HostStatus],
        routes: Sequence[RouteCount],
        remedies: Mapping[str, str],
        notes: Sequence[str],
    ) -> None:
        self._hosts, self._routes, self._remedies, self._notes = hosts, routes, remedies, notes

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain JSON data."""
        return {
            "format_version": FORMAT_VERSION,
            "hosts": {name: {**h._asdict(), "notes": list(h.notes)} for name, h in self._hosts.items()},
            "routes": [{**route._asdict(), "reasons": list(route.reasons)} for route in self._routes],
            "remedies": dict(self._remedies),
            "notes": list(self._notes),
        }

    def __repr__(self) -> str:
        return format_report(self.to_dict())


def save_for_rank(report: Report, path: Path) -> None:
    """Write the JSON, whole or not at all, under a name that no other process of the job uses."""
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or ""
    tags = [f"rank{rank}"] if rank.isdigit() else []
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    if is_worker:
        tags.append(f"pid{os.getpid()}")
    target = path if is_stream(path) else path.with_name(".".join([path.stem, *tags]) + path.suffix)
    data = report.to_dict()
    # A launcher or data loader that ran no model must not replace the report of one that did.
    if not data["routes"] and (is_worker or _has_been_written_since_start(target)):
        return
    write_atomically(target, json.dumps(data, indent=2))


def _has_been_written_since_start(path: Path) -> bool:
    return path.is_file() and not is_stream(path) and path.stat().st_mtime >= _STARTED

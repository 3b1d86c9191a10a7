"""The report: its data, its table and its file."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rocm_accel.files import is_stream, write_atomically
from rocm_accel.text_table import format_table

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
    """A snapshot of what ran and why, made by ``report()``. Prints as a table."""

    def __init__(
        self, hosts: Mapping[str, HostStatus], routes: Sequence[RouteCount], notes: Sequence[str]
    ) -> None:
        self._hosts = hosts
        self._routes = routes
        self._notes = notes

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON data."""
        return {
            "format_version": FORMAT_VERSION,
            "hosts": {name: {**h._asdict(), "notes": list(h.notes)} for name, h in self._hosts.items()},
            "routes": [{**route._asdict(), "reasons": list(route.reasons)} for route in self._routes],
            "notes": list(self._notes),
        }

    def __repr__(self) -> str:
        hosts = format_table(
            ("host", "state", "version", "remarks"),
            [
                (name, host.state, host.version or "-", "\n".join(filter(None, (host.reason, *host.notes))))
                for name, host in self._hosts.items()
            ],
        )
        hosts = "\n".join((hosts, *self._notes))
        if not self._routes:
            return f"{hosts}\n\nNo calls so far."
        routes = format_table(
            ("host", "op", "back end", "calls", "passed over"),
            [(r.host, r.op, r.backend, str(r.calls), "\n".join(r.reasons)) for r in self._routes],
        )
        return f"{hosts}\n\n{routes}"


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

"""Gathering the reports of all the processes that ``rocm-accel run`` starts."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from rocm_accel.reporting.report import HostStatus, Report, RouteCount
from rocm_accel.system.files import write_atomically
from rocm_accel.system.process_hooks import at_exit

#: This private variable names the folder in which each process leaves its report.
VARIABLE = "ROCM_ACCEL__REPORTS"
#: A launcher that never loaded a host must not speak for its workers.
_MOST_TELLING_FIRST = ("unsupported", "patched", "off", "waiting", "absent")


def start_if_asked(report: Callable[[], Report]) -> None:
    if folder := os.environ.get(VARIABLE):
        at_exit(VARIABLE, lambda: _leave_report(report(), Path(folder)))


def _leave_report(report: Report, folder: Path) -> None:
    try:
        # On another node, or after the run, there is no such folder.
        if folder.is_dir():
            write_atomically(folder / f"{os.urandom(16).hex()}.json", json.dumps(report.to_dict()))
    except OSError as error:
        lost = f"process {os.getpid()} could not leave its report in {folder}: {error.strerror}"
        print(f"rocm-accel: {lost}. Here it is:\n{report}", file=sys.stderr)


def merge(folder: Path) -> Report | None:
    """Return the sum of the reports, or None if no process left one."""
    reports = [json.loads(path.read_bytes()) for path in sorted(folder.glob("[!.]*.json"))]
    if not reports:
        return None
    calls: Counter[tuple[str, str, str, tuple[str, ...]]] = Counter()
    for route in (route for data in reports for route in data["routes"]):
        calls[route["host"], route["op"], route["backend"], tuple(route["reasons"])] += route["calls"]
    hosts = {}
    for name in reports[0]["hosts"]:
        rows = [data["hosts"][name] for data in reports]
        row = min(rows, key=lambda row: _MOST_TELLING_FIRST.index(row["state"]))
        notes = dict.fromkeys(note for other in rows for note in other["notes"])
        hosts[name] = HostStatus(row["state"], row["version"], row["reason"], tuple(notes))
    routes = sorted(RouteCount(*key[:3], count, key[3]) for key, count in calls.items())
    remedies = {reason: remedy for data in reports for reason, remedy in data.get("remedies", {}).items()}
    notes = dict.fromkeys(note for data in reports for note in data.get("notes", ()))
    return Report(hosts, routes, remedies, list(notes))

"""A report's JSON data as text for a person: a summary, what to do, then the details."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from rocm_accel.registry import HOST_BACKEND, RECURRENCE
from rocm_accel.reporting.text_table import format_table

_WIDTH = 100
Row = Mapping[str, Any]


def format_report(data: Mapping[str, Any]) -> str:
    routes, remedies = [route for route in data["routes"] if route["op"] != RECURRENCE], data["remedies"]
    slow = {reason: None for row in data["routes"] if row["op"] == RECURRENCE for reason in row["reasons"]}
    # Each reason is written once and numbered: first those with a remedy, and the host's calls before ours.
    by_urgency = sorted(routes, key=lambda route: route["backend"] != HOST_BACKEND)
    reasons = dict.fromkeys(reason for route in by_urgency for reason in route["reasons"])
    numbers = {reason: n for n, reason in enumerate(sorted(reasons, key=lambda r: r not in remedies), 1)}
    advice, others = list[str](), list[str]()
    for reason, number in numbers.items():
        (advice if reason in remedies else others).append(_explained(f"{number:3}. ", reason, remedies))
    hosts = data["hosts"].items()
    notes = [*(f"{name}: {note}" for name, host in hosts for note in host["notes"]), *data["notes"]]
    parts = [
        _section("What makes your model slow", [_explained("   - ", reason, remedies) for reason in slow]),
        _wrap("", _summary(routes)),
        _section("What you can do", advice),
        _table(routes, numbers) if routes else "",
        _section("Other reasons", others),
        _section("Notes", [_wrap("  - ", note) for note in notes]),
        _section("Hosts", [_wrap("  ", _describe_host(name, host)) for name, host in hosts]),
    ]
    return "\n\n".join(filter(None, parts))


def _explained(label: str, reason: str, remedies: Mapping[str, str]) -> str:
    if not (remedy := remedies.get(reason)):
        return _wrap(label, reason)
    return _wrap(label, reason.removesuffix(remedy).rstrip(":; ")) + "\n" + _wrap("     -> ", remedy)


def _summary(routes: Iterable[Row]) -> str:
    left_to_host: dict[str, set[bool]] = defaultdict(set)
    for route in routes:
        left_to_host[route["op"]].add(route["backend"] == HOST_BACKEND)
    groups = {"Routed": {False}, "Partly routed": {False, True}, "Not routed": {True}}
    ops = {
        label: [op for op in sorted(left_to_host) if left_to_host[op] == seen]
        for label, seen in groups.items()
    }
    return " ".join(f"{label}: {', '.join(its)}." for label, its in ops.items() if its) or "No calls so far."


def _table(routes: Iterable[Row], numbers: Mapping[str, int]) -> str:
    calls: Counter[tuple[str, str, str]] = Counter()
    cited: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    for route in routes:
        key = route["host"], route["op"], route["backend"]
        calls[key] += route["calls"]
        cited[key].update(map(numbers.__getitem__, route["reasons"]))
    rows = [
        (*key, str(count), textwrap.fill(", ".join(map(str, sorted(cited[key]))), 36))
        for key, count in calls.items()
    ]
    return format_table(("host", "op", "back end", "calls", "reasons"), rows)


def _describe_host(name: str, host: Row) -> str:
    title = " ".join(filter(None, (name, host["version"])))
    return f"{title}: {host['state']}" + (f" ({host['reason']})" if host["reason"] else "")


def _section(title: str, lines: list[str]) -> str:
    return "\n".join((title, *lines)) if lines else ""


def _wrap(label: str, text: str) -> str:
    indent = " " * max(len(label), 4)
    return textwrap.fill(text, _WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False)

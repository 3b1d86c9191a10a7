"""The results of ``doctor`` for a person."""

from __future__ import annotations

import textwrap
from itertools import groupby
from typing import Any

from rocm_accel.cli.doctor.diagnosis import SLOW_MODEL
from rocm_accel.reporting.text_table import format_table


def format_results(results: dict[str, Any]) -> str:
    gpu = results["gpu"]
    names, architecture = gpu["name"] or "", gpu["architecture"] or ""
    if architecture.lower() != names.lower():
        names = f"{names} {architecture}".strip()
    facts = [("GPU", f"{gpu['count']} x {names}" if names else "none")]
    facts += [(name, version or "-") for name, version in results["versions"].items()]
    hosts = [
        (
            name,
            host["state"],
            host["version"] or ("-" if host["state"] in ("absent", "off") else "unknown"),
            "\n".join(filter(None, (host["reason"], *host["notes"]))),
        )
        for name, host in results["hosts"].items()
    ]
    backends = [(row["op"], row["backend"], row["state"], row["reason"] or "") for row in results["backends"]]
    slow = [finding for finding in results["findings"] if finding["code"] == SLOW_MODEL]
    parts = [
        *map(_finding, slow),
        "\n".join(f"{name:<12}{value}" for name, value in facts),
        format_table(("host", "state", "version", "remarks"), hosts),
        format_table(("op", "back end", "state", "remarks"), backends) if backends else "",
        results["model"] and _model(results["model"], gpu["name"] or "the CPU"),
        *(_finding(finding) for finding in results["findings"] if finding not in slow),
    ]
    problems = sum(finding["severity"] == "problem" for finding in results["findings"])
    verdict = f"{problems} problem{'s' * (problems > 1)} found." if problems else "No problem found."
    if slow:
        verdict = (
            f"{verdict if problems else 'Nothing is broken.'} The model will be slow: see the first lines."
        )
    return "\n\n".join((*filter(None, parts), verdict))


def _model(model: dict[str, Any], device: str) -> str:
    """Sizes that take the same route share a row."""

    def route(call: dict[str, Any]) -> tuple[str, str, str, str]:
        return call["op"], call["case"].rpartition(", ")[0], call["backend"], "\n".join(call["reasons"])

    rows = []
    for (op, form, backend, reasons), calls in groupby(model["calls"], route):
        sizes = [call["case"].rpartition(", ")[2].split()[0] for call in calls]
        rows.append((op, form, ", ".join(sizes), backend, reasons))
    tables = ["", format_table(("op", "call", "tokens", "runs on", "passed over"), rows)] if rows else []
    if unserved := [(row["layer"], str(row["count"]), row["reason"]) for row in model["unserved"]]:
        tables += ["", format_table(("layer that we do not serve", "count", "reason"), unserved)]
    title = f"{model['name']} ({model['type']}), with random tensors on {device}"
    untraced = (
        f"{', '.join(model['untraced'])}: tried at the model's sizes. "
        "A run's report says whether its own modules are routed."
    )
    return "\n".join((title, *model["notes"], *([untraced] if model["untraced"] else []), *tables))


def _finding(finding: dict[str, str]) -> str:
    details = textwrap.indent(f"{finding['message']}\n-> {finding['remedy']}", "  ")
    return f"{finding['severity'].upper()} [{finding['code']}]\n{details}"

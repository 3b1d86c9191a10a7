"""``rocm-accel verify``: every usable back end against float64, each in a child process."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from collections import Counter
from itertools import groupby, product
from typing import Any

from tqdm import tqdm

from rocm_accel import __version__, registry
from rocm_accel.benchmarks import session
from rocm_accel.child_process import START_SECONDS, Child
from rocm_accel.cli import errors
from rocm_accel.cli.parser import chosen_backends
from rocm_accel.cli.verify import checks
from rocm_accel.cli.verify.checks import Outcome, Row, Survey
from rocm_accel.cli.verify.redaction import redact
from rocm_accel.routing import verdicts
from rocm_accel.text_table import format_table

_FORMAT_VERSION = 1
DTYPES = ("bfloat16", "float16", "float32")
#: A back end that has passed nothing by then is broken as a whole, and each failure costs a restart.
_MOST_FAILURES = 5
_GIVEN_UP = Outcome("skipped", f"barred untried, since its first {_MOST_FAILURES} rows failed")
_STATUSES = ("passed", "failed", "refused", "skipped")


def run(arguments: argparse.Namespace) -> int:
    errors.check_writable(arguments.out)
    sizes: Any = ("small",) if arguments.small else ("small", "training")
    rows = [
        Row(op, backend, name, dtype, size)
        for op in registry.OPS
        for backend in chosen_backends(op, arguments.backend)
        for name, case in registry.cases(op).CASES.items()
        for dtype, size in product(DTYPES, sizes)
        if size == "small" or case.fits_training_size()
    ]
    with Child() as child:
        device, machine = child.call(START_SECONDS, session.machine)
        surveys = dict(zip(rows, child.call(START_SECONDS, checks.survey, rows), strict=True))
    outcomes = {row: survey.outcome for row, survey in surveys.items() if survey.outcome}
    try:
        _run_rows([row for row in rows if row not in outcomes], outcomes, arguments.timeout)
    finally:
        # Also when interrupted: what has failed is known.
        _store_failures(machine, surveys, outcomes, may_clear=not arguments.small)

    results = {
        "format_version": _FORMAT_VERSION,
        "device": device,
        "versions": {"rocm-accel": __version__, "python": platform.python_version(), **machine},
        "rows": [_as_data(row, outcomes[row]) for row in rows],
    }
    as_json = json.dumps(results, indent=2)
    print(as_json if arguments.json else _as_text(results))
    errors.write(arguments.out, as_json)
    print(f"\nThe report is in {arguments.out}.", file=sys.stderr)
    statuses = {outcome.status for outcome in outcomes.values()}
    return int("failed" in statuses or "passed" not in statuses)


def _run_rows(rows: list[Row], outcomes: dict[Row, Outcome], seconds: float) -> None:
    with tqdm(total=len(rows), leave=False, disable=None) as progress:
        for (op, backend), its_rows in groupby(rows, lambda row: (row.op, row.backend)):
            progress.set_description(f"{op} on {backend}")
            so_far: Counter[str] = Counter()
            with Child() as child:
                for row in its_rows:
                    if so_far["failed"] >= _MOST_FAILURES and not so_far["passed"]:
                        outcomes[row] = _GIVEN_UP
                    else:
                        # Starting, and importing torch, is not the row's time.
                        child.call(START_SECONDS, session.machine)
                        outcomes[row] = checks.run_in(child, row, seconds)
                    so_far[outcomes[row].status] += 1
                    progress.update()


def _store_failures(
    machine: verdicts.Machine, surveys: dict[Row, Survey], outcomes: dict[Row, Outcome], may_clear: bool
) -> None:
    """Rows can share a kind. Its failure is cleared once all of them have passed, at training size too."""
    by_name: dict[str, list[Row]] = {}
    for row, survey in surveys.items():
        for name in survey.failure_names:
            by_name.setdefault(name, []).append(row)
    changes: dict[str, str | None] = {}
    for name, rows in by_name.items():
        statuses = [outcomes[row].status if row in outcomes else None for row in rows]
        if bad := [
            row
            for row, status in zip(rows, statuses, strict=True)
            if status == "failed" or outcomes.get(row) == _GIVEN_UP
        ]:
            changes[name] = f"{bad[0].case} at {bad[0].size} size: {outcomes[bad[0]].detail}"
        elif may_clear and {*statuses} - {"refused"} == {"passed"}:
            changes[name] = None
    try:
        verdicts.update_verify_failures(machine, changes)
    except OSError as error:
        print(f"rocm-accel: the failures could not be saved, so none has changed: {error}", file=sys.stderr)


def _as_data(row: Row, outcome: Outcome) -> dict[str, Any]:
    return {**row._asdict(), **outcome._asdict(), "detail": outcome.detail and redact(outcome.detail)}


def _as_text(results: dict[str, Any]) -> str:
    summary = []
    for (op, backend), group in groupby(results["rows"], lambda row: (row["op"], row["backend"])):
        rows = list(group)
        counts = Counter(row["status"] for row in rows)
        has_run = counts["passed"] or counts["failed"]
        unrun = [row for row in rows if row["status"] == "skipped"] or ([] if has_run else rows[:1])
        remarks = "\n".join(list(dict.fromkeys(row["detail"] for row in unrun))[:3])
        summary.append((op, backend, *(str(counts[status]) for status in _STATUSES), remarks))
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items() if version)
    parts = [
        f"{results['device']}\n{versions}",
        format_table(("op", "back end", *_STATUSES, "remarks"), summary),
    ]
    columns = ("op", "backend", "case", "dtype", "size", "detail")
    if failed := [
        [row[column] for column in columns] for row in results["rows"] if row["status"] == "failed"
    ]:
        header = ("op", "back end", "case", "dtype", "size", "failure")
        parts.append(f"These kinds of call are now barred on this machine:\n\n{format_table(header, failed)}")
    return "\n\n".join(parts)

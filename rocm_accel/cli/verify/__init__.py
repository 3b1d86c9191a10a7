"""``rocm-accel verify``: every usable back end against float64, in child processes."""

from __future__ import annotations

import argparse
import contextlib
import json
import platform
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, product
from typing import Any

from rocm_accel import registry
from rocm_accel.cli import errors
from rocm_accel.cli.parser import chosen_backends
from rocm_accel.cli.verify import checks, workers
from rocm_accel.cli.verify.checks import Outcome, Row, Survey
from rocm_accel.cli.verify.redaction import redact
from rocm_accel.measuring import session
from rocm_accel.reporting.text_table import format_table
from rocm_accel.routing import verdicts
from rocm_accel.system.child_process import START_SECONDS, Child
from rocm_accel.version import __version__

_FORMAT_VERSION = 1
DTYPES = ("bfloat16", "float16", "float32")
_INTERRUPTED = Outcome("skipped", "the run was interrupted")
_STATUSES = ("passed", "failed", "refused", "skipped")


def run(arguments: argparse.Namespace) -> int:
    errors.check_writable(arguments.out)
    sizes: Any = ("small",) if arguments.small else ("small", "training")
    rows = [
        Row(op, backend, name, dtype, size)
        for op in registry.all_ops()
        for backend in chosen_backends(op, arguments.backend)
        for name, case in registry.cases(op).CASES.items()
        for dtype, size in product(DTYPES, sizes)
        if size == "small" or case.fits_training_size()
    ]
    with Child() as child:
        device, machine = child.call(START_SECONDS, session.machine)
        count = arguments.jobs or child.call(START_SECONDS, workers.how_many_fit)
        surveys = dict(zip(rows, child.call(START_SECONDS, checks.survey, rows), strict=True))
    outcomes = {row: survey.outcome for row, survey in surveys.items() if survey.outcome}
    to_run = [row for row in rows if row not in outcomes]
    with _signals_caught() as (cancelled, signals):
        try:
            with contextlib.suppress(KeyboardInterrupt):
                workers.Workers(to_run, outcomes, arguments.timeout, cancelled).run(count)
        finally:
            outcomes = {row: outcomes.get(row, _INTERRUPTED) for row in rows}
            _store_failures(machine, surveys, outcomes, may_clear=not arguments.small)
        verified = {row[:2] for row in to_run if outcomes[row].status == "passed"}
        unverified = dict.fromkeys(row[:2] for row in to_run if row[:2] not in verified)
        results = {
            "format_version": _FORMAT_VERSION,
            "device": device,
            "versions": {"rocm-accel": __version__, "python": platform.python_version(), **machine},
            "interrupted": _INTERRUPTED in outcomes.values(),
            "unverified": [{"op": op, "backend": backend} for op, backend in unverified],
            "rows": [_as_data(row, outcome) for row, outcome in outcomes.items()],
        }
        as_json = json.dumps(results, indent=2)
        # The file comes first, since Ctrl-C also ends whoever reads our output.
        try:
            errors.write(arguments.out, as_json)
        finally:
            print(as_json if arguments.json else _as_text(results), flush=True)
    print(f"\nThe report is in {arguments.out}.", file=sys.stderr)
    has_failed = any(outcome.status == "failed" for outcome in outcomes.values())
    return 128 + signals[0] if signals else int(has_failed or bool(unverified) or not verified)


@contextlib.contextmanager
def _signals_caught() -> Iterator[tuple[threading.Event, list[int]]]:
    """SIGINT and SIGTERM only set the event and join the list, so that not even a second one loses a row."""
    cancelled = threading.Event()
    signals: list[int] = []

    def note(number: int, frame: object) -> None:
        signals.append(number)
        # A second handler can run inside the first, which then holds the event's lock.
        if len(signals) == 1:
            cancelled.set()

    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers.callback(signal.signal, number, signal.signal(number, note))
        yield cancelled, signals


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
        bad = [row for row in rows if outcomes[row].status == "failed" or outcomes[row] == workers.GIVEN_UP]
        if bad:
            changes[name] = f"{bad[0].case} at {bad[0].size} size: {outcomes[bad[0]].detail}"
        elif may_clear and {outcomes[row].status for row in rows} - {"refused"} == {"passed"}:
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
    failed = [[row[column] for column in columns] for row in results["rows"] if row["status"] == "failed"]
    if failed:
        header = ("op", "back end", "case", "dtype", "size", "failure")
        parts.append(f"These kinds of call are now barred on this machine:\n\n{format_table(header, failed)}")
    if unverified := ", ".join(f"{entry['op']} on {entry['backend']}" for entry in results["unverified"]):
        parts.append(f"Not verified, since no row passed: {unverified}.")
    if results["interrupted"]:
        parts.append("The run was interrupted. The rows that it did not reach count as skipped.")
    return "\n\n".join(parts)

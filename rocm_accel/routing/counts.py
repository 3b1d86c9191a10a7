"""Calls by route, for the life of the process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rocm_accel.reporting.reasons import Reason
from rocm_accel.reporting.report import RouteCount
from rocm_accel.system.process_hooks import after_fork

#: Each reason comes with the back end that it is about, or with None where it is about the call.
Reasons = tuple[tuple[str | None, Reason], ...]


class Counter:
    __slots__ = ("calls",)

    def __init__(self) -> None:
        self.calls = 0


_counters: dict[tuple[str, str, str, Reasons], Counter] = {}


def counter(host: str, op: str, backend: str, reasons: Reasons) -> Counter:
    return _counters.setdefault((host, op, backend, reasons), Counter())


def as_texts(reasons: Reasons) -> tuple[str, ...]:
    return tuple(f"{name}: {reason}" if name else str(reason) for name, reason in reasons)


def snapshot() -> list[RouteCount]:
    return sorted(
        RouteCount(host, op, backend, count.calls, as_texts(reasons))
        for (host, op, backend, reasons), count in _counters.copy().items()
        if count.calls
    )


def remedies() -> dict[str, str]:
    """Return the remedies for the reasons that calls have met, by the text of the reason."""
    met = [reasons for (*_, reasons), count in _counters.copy().items() if count.calls]
    return {as_texts((pair,))[0]: pair[1].remedy for reasons in met for pair in reasons if pair[1].remedy}


def reasons_of(counters: list[Counter]) -> list[Reason]:
    return [reason for key, count in _counters.copy().items() if count in counters for _, reason in key[-1]]


@contextlib.contextmanager
def paused() -> Iterator[list[tuple[Counter, int]]]:
    """The calls made meanwhile are a trial of ours, and no part of the user's report.

    Afterwards the list says how many each counter has missed.
    """
    before = {key: count.calls for key, count in _counters.copy().items()}
    missed: list[tuple[Counter, int]] = []
    try:
        yield missed
    finally:
        for key, count in _counters.copy().items():
            if calls := count.calls - before.get(key, 0):
                missed.append((count, calls))
                count.calls -= calls


def _start_from_zero() -> None:
    for count in _counters.values():
        count.calls = 0


after_fork(_start_from_zero)

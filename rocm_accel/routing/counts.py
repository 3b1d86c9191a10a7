"""Calls by route, for the life of the process."""

from __future__ import annotations

from rocm_accel.process_hooks import after_fork
from rocm_accel.reporting import RouteCount


class Counter:
    __slots__ = ("calls",)

    def __init__(self) -> None:
        self.calls = 0


_counters: dict[tuple[str, str, str, tuple[str, ...]], Counter] = {}


def counter(host: str, op: str, backend: str, reasons: tuple[str, ...]) -> Counter:
    key = (host, op, backend, reasons)
    return _counters.get(key) or _counters.setdefault(key, Counter())


def snapshot() -> list[RouteCount]:
    return sorted(
        RouteCount(host, op, backend, count.calls, reasons)
        for (host, op, backend, reasons), count in _counters.copy().items()
        if count.calls
    )


def _start_from_zero() -> None:
    for count in _counters.values():
        count.calls = 0


after_fork(_start_from_zero)

"""Checking and timing the contenders of a case."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from typing import Any

import torch

from rocm_accel import report
from rocm_accel.measuring import session
from rocm_accel.measuring.comparison import Comparison, Setup, Work
from rocm_accel.system import torch_internals
from rocm_accel.system.child_process import summary

#: The relative error that rounding alone explains. Twice the baseline's own error is allowed too.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_CACHE_FLUSH_BYTES = 512 * 2**20
#: About a millisecond, in which the CPU queues the work, so that its own pace is not measured.
_HEAD_START_CYCLES = 2_000_000


def measure(case: Comparison, setup: Setup) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [
        {
            "name": c.name,
            "seconds": None,
            "noise": None,
            "peak_bytes": None,
            "error": None,
            "problem": None,
            "routes": [],
        }
        for c in case.contenders
    ]
    samples: list[list[float]] = [[] for _ in rows]

    for turn in range(1 if setup.small else case.rounds):
        for contender, row, seconds in zip(case.contenders, rows, samples, strict=True):
            if row["problem"] or (turn and not contender.timed):
                continue
            try:
                before = _calls()
                with contender.prepare() as work:
                    if turn == 0 and contender.checked:
                        found = session.relative_error(work(), case.expected)
                        allowed = _allowed_error(setup, rows[0]["error"] or case.rounding_error)
                        if not found <= (math.inf if row is rows[0] else allowed):
                            row["problem"] = f"wrong: relative error {found:.1e}"
                            continue
                        row["error"] = found
                    if not contender.timed:
                        continue
                    work()
                    session.reset_peak_memory(setup.device)
                    seconds += _time(work, case, setup)
                    row["peak_bytes"] = session.peak_memory(setup.device) if case.clock == "step" else None
                row["routes"] = sorted({*row["routes"], *(_calls() - before)})
            except Exception as error:
                row["problem"] = f"failed: {summary(error)}"

    for row, seconds in zip(rows, samples, strict=True):
        if seconds and not row["problem"]:
            row["seconds"] = statistics.median(seconds)
            row["noise"] = _standard_error(seconds)
        row["time_over_baseline"] = (
            row["seconds"] and rows[0]["seconds"] and row["seconds"] / rows[0]["seconds"]
        )
    return {"clock": case.clock, "baseline": rows[0]["name"], "results": rows}


def _allowed_error(setup: Setup, baseline_error: float) -> float:
    # In a mixture of experts with random weights, rounding changes routes and so gives everyone a large
    # error. Twice that would let a result of zeros pass.
    return max(_TOLERANCE[setup.dtype], baseline_error + min(baseline_error, 0.1))


def _standard_error(seconds: list[float]) -> float:
    """Of their median, from the quartiles, so that one interrupted sample does not count."""
    low, _, high = statistics.quantiles(seconds)
    return (high - low) / len(seconds) ** 0.5


def _calls() -> Counter[str]:
    calls: Counter[str] = Counter()
    for route in report().to_dict()["routes"]:
        calls[f"{route['op']}: {route['backend']}"] += route["calls"]
    return calls


def _time(work: Work, case: Comparison, setup: Setup) -> list[float]:
    if case.clock == "kernel" and setup.device.type == "cuda":
        return _device_seconds(work, setup.device)
    repeats = 200 if case.clock == "call" else case.queued

    def loop() -> None:
        for _ in range(repeats):
            work()

    return [
        session.wall_seconds(loop, setup.device) / repeats for _ in range(2 if setup.small else case.samples)
    ]


def _device_seconds(work: Work, device: torch.device) -> list[float]:
    flush = torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.int8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(20)]
    for start, end in events:
        torch_internals.gpu_sleep(_HEAD_START_CYCLES)
        flush.zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize(device)
    return [start.elapsed_time(end) / 1e3 for start, end in events]

"""Checking and timing several contenders that do the same work."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.measuring import session
from rocm_accel.system.errors import summary

#: Rounding alone explains this relative error.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}

Work = Callable[[], Sequence[Tensor]]


class Contender(NamedTuple):
    name: str
    make_work: Callable[[], Work]
    #: The work is made and done inside this context, anew in each round.
    within: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    checked: bool = True
    #: A baseline that is not timed still shows how much error rounding explains.
    timed: bool = True
    #: A peer that rounds more often than the baseline may be this far off, and still do the same work.
    allowed_error: float = 0.0
    #: If the work runs in another process, this gives that one's peak memory since it was last called.
    peak_elsewhere: Callable[[], int | None] | None = None


def measure(
    contenders: Sequence[Contender],
    expected: Sequence[Tensor],
    dtype: torch.dtype,
    clock: Callable[[Work], list[float]],
    rounds: int,
    baseline_error: float = 0.0,
) -> list[dict[str, Any]]:
    """Gives a row for each contender. They take turns, so that a drift of the clocks affects them all.

    The first is the baseline. ``baseline_error`` stands in for its error if it cannot run.
    """
    blank = dict.fromkeys(("seconds", "noise", "error", "problem"))
    rows: list[dict[str, Any]] = [{"name": contender.name, **blank} for contender in contenders]
    samples: list[list[float]] = [[] for _ in rows]

    for turn in range(rounds):
        for contender, row, seconds in zip(contenders, rows, samples, strict=True):
            if row["problem"] or (turn and not contender.timed):
                continue
            try:
                with contender.within():
                    work = contender.make_work()
                    if turn == 0 and contender.checked:
                        found = relative_error(work(), expected)
                        allowed = _allowed_error(dtype, rows[0]["error"] or baseline_error)
                        if not found <= (
                            math.inf if row is rows[0] else max(allowed, contender.allowed_error)
                        ):
                            row["problem"] = f"wrong: relative error {found:.1e}"
                            continue
                        row["error"] = found
                    if contender.timed:
                        work()
                        seconds += clock(work)
            except Exception as error:
                row["problem"] = f"failed: {summary(error)}"

    for row, seconds in zip(rows, samples, strict=True):
        if seconds and not row["problem"]:
            # The noise is the standard error of the median. Quartiles ignore an interrupted sample.
            low, _, high = statistics.quantiles(seconds)
            row.update(seconds=statistics.median(seconds), noise=(high - low) / len(seconds) ** 0.5)
        baseline = rows[0]["seconds"]
        row["time_over_baseline"] = row["seconds"] and baseline and row["seconds"] / baseline
    return rows


def wall_samples(work: Work, device: torch.device, repeats: int, samples: int) -> list[float]:
    """Gives the seconds of one step in each sample, which waits for the device only after all its repeats."""

    def loop() -> None:
        for _ in range(repeats):
            work()

    return [session.wall_seconds(loop, device) / repeats for _ in range(samples)]


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Gives the largest, over the tensors, of the error's norm over the expected norm. NaN stays NaN."""
    errors = []
    for a, e in zip(actual, expected, strict=True):
        # This runs on the results' device, since a CPU is slow, and in parts, since a GPU may be nearly full.
        parts = zip(*(torch.atleast_1d(x.detach()).chunk(16) for x in (a, e)), strict=True)
        on_device = ((x.float(), y.to(x.device).float()) for x, y in parts)
        error, size = torch.stack([torch.stack([(x - y).norm(), y.norm()]) for x, y in on_device]).norm(dim=0)
        errors.append(float(error / size.clamp(min=1e-30)))
    return float(torch.tensor(errors).max())


def _allowed_error(dtype: torch.dtype, baseline_error: float) -> float:
    # Twice the baseline's error is allowed, up to a point. In a mixture of experts with random weights,
    # rounding changes routes and gives everyone a large error, and twice that would let zeros pass.
    return max(_TOLERANCE[dtype], baseline_error + min(baseline_error, 0.1))

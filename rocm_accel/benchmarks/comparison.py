"""A comparison of ours with the peers that are installed, and the clocks that it is timed by."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rocm_accel.libraries.aiter import installation
from rocm_accel.measuring import session, timing
from rocm_accel.measuring.timing import Contender, Work
from rocm_accel.reporting.reasons import Reason
from rocm_accel.routing import counts
from rocm_accel.system import torch_internals

OURS, OURS_IN_TE = "rocm_accel", "rocm_accel in TE"
_CACHE_FLUSH_BYTES = 512 * 2**20
#: The GPU idles for about a millisecond while the CPU queues the work, so the CPU's pace is not measured.
_HEAD_START_CYCLES = 2_000_000


class Setup(NamedTuple):
    """Where a comparison runs. ``small`` shrinks it to a check that it works."""

    device: torch.device
    dtype: torch.dtype
    small: bool

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def length(self, full: int) -> int:
        return max(full // 64, 1) if self.small else full

    def has(self, peer: str) -> bool:
        """Peers are GPU libraries. One that is installed but broken gets a row that says so."""
        return self.device.type == "cuda" and importlib.util.find_spec(peer) is not None

    def has_aiter(self) -> bool:
        return self.device.type == "cuda" and not isinstance(installation.find(), Reason)


class Comparison(NamedTuple):
    #: The first is the baseline of the ratios.
    contenders: Sequence[Contender]
    #: "kernel" is device time with cold caches, "call" wall time in a tight loop, and "step" wall time.
    #: With "own", the work times itself, and returns the seconds.
    clock: Literal["kernel", "call", "step", "own"]
    #: The work must return these results, which come from a run in higher precision.
    expected: Sequence[Tensor]
    rounds: int = 3
    #: The wall clocks take this many samples in each round.
    samples: int = 5
    #: This many steps run between two waits for the device, so that the CPU's time overlaps the kernels'.
    queued: int = 1
    #: This stands in for the error of a baseline that does not fit in memory.
    rounding_error: float = 0.0
    #: Measuring ends with this, which gives back what the contenders share, such as a process group.
    close: Callable[[], None] = lambda: None


#: A case is a name and a function that builds its tensors when its turn comes.
Cases = Iterator[tuple[str, Callable[[], Comparison]]]


def both_passes(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Work:
    return lambda: [out := function(*inputs), *torch.autograd.grad(out, inputs, grad)]


def measure(case: Comparison, setup: Setup) -> dict[str, Any]:
    """Gives each contender's time and error, the back ends that it ran on, and a step's peak memory."""
    # The fp32 model behind the expected results may wait in a cycle of references, and count towards a peak.
    gc.collect()
    seen: dict[str, dict[str, Any]] = {c.name: {"peak_bytes": None, "routes": []} for c in case.contenders}
    take_peak: Callable[[], int | None] = partial(session.take_peak_memory, setup.device)

    @contextlib.contextmanager
    def watching(contender: Contender) -> Iterator[None]:
        nonlocal take_peak
        before, row = _calls(), seen[contender.name]
        take_peak = contender.peak_elsewhere or partial(session.take_peak_memory, setup.device)
        with contender.within():
            yield
            row["peak_bytes"] = take_peak() if case.clock == "step" else None
        row["routes"] = sorted({*row["routes"], *(_calls() - before)})

    def clock(work: Work) -> list[float]:
        if case.clock == "own":
            return [float(work()[0]) for _ in range(case.samples)]
        take_peak()
        if case.clock == "kernel" and setup.device.type == "cuda":
            return _device_seconds(work, setup.device)
        repeats = 200 if case.clock == "call" else case.queued
        return timing.wall_samples(work, setup.device, repeats, 2 if setup.small else case.samples)

    watched = [contender._replace(within=partial(watching, contender)) for contender in case.contenders]
    rounds = 1 if setup.small else case.rounds
    with contextlib.closing(case):
        rows = timing.measure(watched, case.expected, setup.dtype, clock, rounds, case.rounding_error)
    for row in rows:
        row.update(seen[row["name"]], **({"peak_bytes": None} if row["problem"] else {}))
    return {"clock": case.clock, "baseline": rows[0]["name"], "results": rows}


def _calls() -> Counter[str]:
    calls: Counter[str] = Counter()
    for route in counts.snapshot():
        calls[f"{route.op}: {route.backend}"] += route.calls
    return calls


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

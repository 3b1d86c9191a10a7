#!/usr/bin/env python3
"""Finds the longest row on which a QLoRA step of Llama 3.1 8B fits in a smaller GPU's memory.

Stock, Unsloth (if it is installed) and rocm_accel with low_memory each get a process, whose allocator is
capped while it tries whole steps. Each answer is a length that ran. A row 5% longer failed, or would need
more than the cap if memory went on growing as it did between the last two steps.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rocm_accel.benchmarks import adapter_jobs, adapters
from rocm_accel.benchmarks.comparison import OURS, Setup
from rocm_accel.measuring import session
from rocm_accel.system.child_process import START_SECONDS, Child

_MARGIN, _MOST_GROWTH, _STEP = 1.05, 4, 256
#: Unsloth sets this for itself, so everyone gets it.
_VARIABLES = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", **adapter_jobs.UNSLOTH_VARIABLES}


def longest(peak_at: Callable[[int], int | None], peaks: dict[int, int], start: int, cap: int) -> int:
    """``peaks`` holds the bytes of each length that has fitted. A long step is slow, so we try few."""
    fails = sys.maxsize
    while True:
        length = start
        if len(peaks) > 1:
            (shorter, less), (fits, peak) = sorted(peaks.items())[-2:]
            limit = fits + (cap - peak) * (fits - shorter) / max(peak - less, 1)
            if min(limit, fails) <= _MARGIN * fits + _STEP:
                return fits
            length = int(min(limit / _MARGIN**0.5, fails / _MARGIN, _MOST_GROWTH * fits))
        elif fails <= start:
            length = fails // 2
        length = length // _STEP * _STEP
        if length in peaks:
            return length
        if (found := peak_at(length)) is None:
            fails = length
        else:
            peaks[length] = found


def _logged(peak_at: Callable[[int], int | None], length: int) -> int | None:
    peak = peak_at(length)
    print(f"  {length} tokens: {session.format_memory(peak) if peak else 'too long'}", file=sys.stderr)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caps", nargs="*", type=float, default=[16, 24], metavar="GIB", help="default: 16 24")
    caps = sorted(parser.parse_args().caps)
    if (device := session.best_device()).type != "cuda":
        parser.error("this needs a GPU")
    setup = Setup(device, session.best_dtype(device), small=False)
    job = adapters.job_on_8b(setup, is_four_bit=True, longest_row=2**18)
    # Each has its loader, and a length to start from.
    contenders = {"stock": (job.load, 2048)}
    contenders |= {"Unsloth": (job.load_in_unsloth, 16384)} if setup.has("unsloth") else {}
    contenders |= {OURS: (job.load, 32768)}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        children = {name: stack.enter_context(Child(_VARIABLES)) for name in contenders}
        loading = {
            name: threads.submit(children[name].call, START_SECONDS, adapter_jobs.keep, load)
            for name, (load, _) in contenders.items()
        }
        for name, child in children.items():
            peaks = {0: loading[name].result()}
            for gibibytes in caps:
                cap = int(gibibytes * 2**30)
                peak_at = partial(child.call, START_SECONDS, adapter_jobs.peak_within, job, cap, name == OURS)
                length = longest(partial(_logged, peak_at), peaks, contenders[name][1], cap)
                print(f"{name}, {gibibytes:g} GiB: {length} tokens", flush=True)
            # The next one needs the host memory that this one has pinned.
            child.stop()


if __name__ == "__main__":
    main()

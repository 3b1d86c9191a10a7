#!/usr/bin/env python3
"""Finds the longest row on which a QLoRA step of Llama 3.1 8B fits in a smaller GPU's memory.

Stock, Unsloth (if it is installed) and rocm_accel with low_memory each get a process, which fills the rest of
the GPU while it tries a whole step. Each answer is a length that ran, within 4% of one that would not fit.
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

_MARGIN, _STEP = 1.04, 256
#: Unsloth sets this for itself, so everyone gets it.
_VARIABLES = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", **adapter_jobs.UNSLOTH_VARIABLES}


def longest(peak_at: Callable[[int], int | None], start: int, cap: int, fixed: int) -> int:
    """Memory grows about in proportion to the length, from ``fixed`` bytes. A step that fits is slow."""
    fits, fails, length = 0, sys.maxsize, start
    while length > fits:
        if (peak := peak_at(length)) is None:
            fails, guess = length, length / _MARGIN
        else:
            fits, guess = length, length * (cap - fixed) / (peak - fixed)
            if min(guess, fails) <= _MARGIN * fits + _STEP:
                break
            guess = min(guess / _MARGIN**0.5, fails / _MARGIN)
        length = int(guess) // _STEP * _STEP
    return fits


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
    # Each has its loader, and a length that surely fits.
    contenders = {"stock": (job.load, 2048), OURS: (job.load, 32768)}
    contenders |= {"Unsloth": (job.load_in_unsloth, 16384)} if setup.has("unsloth") else {}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        calls = {
            name: partial(stack.enter_context(Child(_VARIABLES)).call, START_SECONDS) for name in contenders
        }
        loading = {
            name: threads.submit(calls[name], adapter_jobs.keep, x[0]) for name, x in contenders.items()
        }
        weights = {name: future.result() for name, future in loading.items()}
        for name, (_, length) in contenders.items():
            fixed, last_cap = weights[name], None
            for cap in (int(gibibytes * 2**30) for gibibytes in caps):
                if last_cap:
                    length = int(length * (cap - fixed) / (last_cap - fixed)) // _STEP * _STEP
                peak_at = partial(
                    _logged, partial(calls[name], adapter_jobs.peak_within, job, cap, name == OURS)
                )
                length, last_cap = longest(peak_at, length, cap, fixed), cap
                print(f"{name}, {cap / 2**30:g} GiB: {length} tokens", flush=True)


if __name__ == "__main__":
    main()

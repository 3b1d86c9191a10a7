"""``rocm-accel bench``: every case, ours beside each installed peer, in one run."""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import operator
import pkgutil
import sys
from typing import Any

import torch
from tqdm import tqdm

from rocm_accel import benchmarks
from rocm_accel.adapters.base import installed_version
from rocm_accel.benchmarks.comparison import OURS, Cases, Setup, measure
from rocm_accel.cli.bench import plot
from rocm_accel.cli.errors import UsageError
from rocm_accel.measuring import session
from rocm_accel.reporting.text_table import format_table
from rocm_accel.version import __version__

_FORMAT_VERSION = 1
_LIBRARIES = (
    *("torch", "triton", "transformers", "peft", "trl", "bitsandbytes", "transformer-engine"),
    *("liger-kernel", "unsloth", "amd-aiter", "megatron-core"),
    # These can change what stock runs.
    *("kernels", "flash-linear-attention", "fla-core", "causal-conv1d"),
)


def run(arguments: argparse.Namespace) -> int:
    device = session.best_device()
    setup = Setup(device, session.best_dtype(device), arguments.small or device.type == "cpu")
    known = dict(_all_cases(setup))
    names = _chosen(list(known), arguments.cases, arguments.exact)
    if arguments.list:
        print("\n".join(names))
        return 0

    if arguments.plot:
        plot.check(arguments.plot)
    cases = []
    for name in (progress := tqdm(names, leave=False, disable=None)):
        progress.set_description(name)
        # What the compiler keeps of an earlier case would count towards this one's peak memory.
        torch.compiler.reset()
        gc.collect()
        torch.manual_seed(0)
        cases.append({"name": name, **measure(known[name](), setup)})

    versions = {name: version for name in _LIBRARIES if (version := installed_version(name))}
    results = {
        "format_version": _FORMAT_VERSION,
        "device": session.describe(setup.device),
        "dtype": str(setup.dtype).removeprefix("torch."),
        "small": setup.small,
        "versions": {"rocm-accel": __version__, **versions},
        "hub_kernels": _hub_kernels(),
        "cases": cases,
    }
    print(json.dumps(results, indent=2) if arguments.json else _as_text(results))
    if arguments.plot:
        plot.write(arguments.plot, results)
    ours = [row for case in cases for row in case["results"] if row["name"].startswith(OURS)]
    return int(any(row["problem"] for row in ours))


def _all_cases(setup: Setup) -> Cases:
    for _, name, _ in pkgutil.iter_modules(benchmarks.__path__, f"{benchmarks.__name__}."):
        if hasattr(module := importlib.import_module(name), "cases"):
            yield from module.cases(setup)


def _chosen(names: list[str], words: list[str], is_exact: bool) -> list[str]:
    matches, relation = (operator.eq, "is named") if is_exact else (str.startswith, "starts with")
    for word in words:
        if not any(matches(name, word) for name in names):
            raise UsageError(f"no case {relation} {word!r}; rocm-accel bench --list names them")
    return [name for name in names if not words or any(matches(name, word) for word in words)]


def _hub_kernels() -> list[str] | None:
    """Names those that anyone loaded in this process. Gives None if ``kernels`` is too old to keep a list."""
    if (kernels := sys.modules.get("kernels")) is None:
        return []
    if not hasattr(kernels, "get_loaded_kernels"):
        return None
    return sorted({kernel.module.__name__ for kernel in kernels.get_loaded_kernels()})


def _ratio(ratio: float | None, baseline: str) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2f} x a copy" if baseline == "copy" else f"{1 / ratio:.2f} x {baseline}'s speed"


def _as_text(results: dict[str, Any]) -> str:
    rows = [
        (
            "" if number else case["name"],
            row["name"],
            "-" if row["seconds"] is None else session.format_seconds(row["seconds"]),
            _ratio(row["time_over_baseline"], case["baseline"]) if number else "",
            session.format_memory(row["peak_bytes"]),
            "-" if row["error"] is None else f"{row['error']:.0e}",
            row["problem"] or ", ".join(row["routes"]),
        )
        for case in results["cases"]
        for number, row in enumerate(case["results"])
    ]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    sizes = ", tiny sizes" if results["small"] else ""
    table = format_table(("case", "contender", "time", "ratio", "peak memory", "error", "ran on"), rows)
    loaded = results["hub_kernels"]
    hub = (
        "unknown, since this kernels package keeps no list" if loaded is None else ", ".join(loaded) or "none"
    )
    machine = f"{results['device']}, {results['dtype']}{sizes}"
    return f"{machine}\n{versions}\nHub kernels loaded in this process: {hub}\n\n{table}"

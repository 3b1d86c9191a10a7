"""``rocm-accel warmup``: AITER's builds, then the verdicts and Triton kernels of a model's calls."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from rocm_accel.benchmarks import session, workloads
from rocm_accel.child_process import Child, ChildFailed, is_out_of_memory
from rocm_accel.cli.errors import UsageError, settings_checked
from rocm_accel.cli.warmup import steps
from rocm_accel.libraries.aiter import installation, prebuild
from rocm_accel.libraries.aiter.installation import Install
from rocm_accel.reasons import Reason
from rocm_accel.settings import BUILD_VARIABLE, build_seconds, resolve
from rocm_accel.text_table import format_table

_FORMAT_VERSION = 1
#: So many failures for one cause show that the rest would fail too.
_ENOUGH_FAILURES = 4

_Row = dict[str, str]


def run(arguments: argparse.Namespace) -> int:
    with settings_checked():
        settings, seconds = resolve(anywhere=True, strict=False), build_seconds()
    if arguments.arch and arguments.model:
        raise UsageError("--arch only builds, for every model alike: leave out --model")
    results: dict[str, Any] = {"format_version": _FORMAT_VERSION, "built": [], "warmed": [], "failed": []}
    with Child() as child:
        # First, so that a misspelt model does not wait for the builds.
        jobs = [] if arguments.arch else workloads.list_jobs(child, arguments.model, dtype=arguments.dtype)
        results["not_built_because"] = _build(arguments, seconds, results)
        for job in tqdm(jobs, "filling the caches", leave=False, disable=None):
            label = f"{job.host} {job.op}: {job.label}"
            try:
                routes = child.call(seconds, workloads.routes_of, job, settings)
                results["warmed"].append({"step": label, "backends": [backend for backend, _ in routes]})
            except ChildFailed as failure:
                # Smaller sizes have left the same verdicts and kernels.
                if not is_out_of_memory(failure):
                    results["failed"].append({"step": label, "failure": str(failure)})
    print(json.dumps(results, indent=2) if arguments.json else _as_text(results))
    # Without AITER there are still caches to fill, but an AITER that cannot be built is a failure.
    should_build = arguments.arch or not isinstance(installation.find(), Reason)
    return int(bool(results["failed"] or (should_build and results["not_built_because"])))


def _amd_architecture() -> str | None:
    return session.machine()[1]["architecture"] if torch.version.hip and torch.cuda.is_available() else None


def _build(arguments: argparse.Namespace, seconds: float, results: dict[str, Any]) -> str | None:
    """Why nothing could be built, if so."""
    install = installation.find()
    if isinstance(install, Reason):
        return str(install)
    present = _amd_architecture()
    if (architecture := arguments.arch or present) is None:
        raise UsageError("torch sees no AMD GPU to build AITER for: name one, as with --arch gfx942")
    if reason := installation.why_unusable() or install.why_not_for(architecture):
        return str(reason)
    if obstacle := prebuild.why_not_for(install, architecture, has_gpu=present is not None):
        return obstacle
    before = set(install.built_modules())
    with (
        tempfile.TemporaryDirectory(prefix="rocm_accel-") as scratch,
        Child(prebuild.variables_for(architecture, Path(scratch)) if arguments.arch else {}) as child,
    ):
        results["failed"] += _failures(child, seconds, steps.steps(arguments.skip), install)
    results["built"] = sorted(set(install.built_modules()) - before)
    results["folder"] = str(install.jit_folder())
    return None


def _failures(child: Child, seconds: float, to_do: list[steps.Step], install: Install) -> list[_Row]:
    """Takes the steps, and gives a row for each cause of failure."""
    try:
        child.call(seconds, prebuild.load_core)
    except ChildFailed as failure:
        return [_row("importing AITER", failure)]
    before, rows = install.built_modules(), []
    by_cause: dict[str, dict[str, Path]] = {}
    for step in (progress := tqdm(to_do, leave=False, disable=None)):
        progress.set_description(str(step))
        try:
            for module, (cause, log) in child.call(seconds, steps.build, step).items():
                by_cause.setdefault(cause, {})[module] = log
        except ChildFailed as failure:
            rows.append(_row(str(step), failure))
        # An error outside the compiler, such as another signature, would recur in hundreds of steps.
        if len(rows) == _ENOUGH_FAILURES and len({row["failure"] for row in rows}) == 1:
            rows = [{**rows[0], "step": f"{rows[0]['step']}, and others, so warmup stopped"}]
            break
        if len(by_cause) == 1 and install.built_modules() == before:
            ((cause, logs),) = by_cause.items()
            if len(logs) >= _ENOUGH_FAILURES:
                return [*rows, _build_row("every build, so warmup stopped", cause, logs)]
    return rows + [_build_row("\n".join(logs), cause, logs) for cause, logs in by_cause.items()]


def _row(step: str, failure: ChildFailed) -> _Row:
    remedy = f"; {BUILD_VARIABLE} gives it longer" if failure.how == "hung" else ""
    return {"step": step, "failure": f"{failure}{remedy}"}


def _build_row(step: str, cause: str, logs: dict[str, Path]) -> _Row:
    return {"step": step, "failure": f"{cause}\nfull log: {next(iter(logs.values()))}"}


def _as_text(results: dict[str, Any]) -> str:
    lines = []
    if results["not_built_because"]:
        lines.append(f"Nothing was built. {results['not_built_because']}")
    elif results["built"]:
        lines += [f"Built in {results['folder']}:", *(f"  {module}" for module in results["built"])]
    elif not results["failed"]:
        lines.append(f"AITER's modules in {results['folder']} were all built already.")
    if backends := sorted({backend for step in results["warmed"] for backend in step["backends"]}):
        lines.append(f"Filled the caches with {len(results['warmed'])} calls, on {', '.join(backends)}.")
    if results["failed"]:
        lines.append(
            format_table(("failed step", "failure"), [tuple(row.values()) for row in results["failed"]])
        )
    return "\n".join(lines)

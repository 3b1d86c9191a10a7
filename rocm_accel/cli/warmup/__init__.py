"""``rocm-accel warmup``: AITER's builds, then the verdicts and Triton kernels of a model's calls."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from rocm_accel.cli.errors import UsageError, settings_checked
from rocm_accel.cli.warmup import steps
from rocm_accel.libraries.aiter import builds, installation, prebuild
from rocm_accel.libraries.aiter.installation import Install
from rocm_accel.measuring import session, workloads
from rocm_accel.reporting.reasons import Reason
from rocm_accel.reporting.text_table import format_table
from rocm_accel.settings import BUILD_VARIABLE, build_seconds, resolve
from rocm_accel.system.child_process import Child, ChildFailed
from rocm_accel.system.errors import is_out_of_memory

_FORMAT_VERSION = 1
#: So many failures for one cause show that the rest of an op would fail too.
_ENOUGH_FAILURES = 4

_Row = dict[str, str]


def run(arguments: argparse.Namespace) -> int:
    with settings_checked():
        settings, seconds = resolve(anywhere=True, strict=False), build_seconds()
    if arguments.arch and arguments.model:
        raise UsageError("--arch only builds, for every model alike: leave out --model")
    results: dict[str, Any] = {"format_version": _FORMAT_VERSION, "built": [], "warmed": [], "failed": []}
    results["left_out"] = {}
    with Child() as child:
        # This comes first, so that a misspelt model does not wait for the builds.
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
    """Builds what is missing, or says why nothing could be built."""
    install = installation.find()
    if isinstance(install, Reason):
        return str(install)
    if (architecture := arguments.arch or _amd_architecture()) is None:
        raise UsageError("torch sees no AMD GPU to build AITER for: name one, as with --arch gfx942")
    if reason := installation.why_unusable() or install.why_not_for(architecture):
        return str(reason)
    if obstacle := prebuild.why_not_for(install, architecture):
        return obstacle
    wanted = {op: kernels for op, kernels in steps.compiled_kernels().items() if op not in arguments.skip}
    reasons = {op: kernels.why_not_for(architecture) for op, kernels in wanted.items()}
    results["left_out"] = {op: str(reason) for op, reason in reasons.items() if reason}
    to_do = [list(steps.steps(op, arguments.skip)) for op in wanted if not reasons[op]]
    before = set(install.built_modules())
    with (
        tempfile.TemporaryDirectory(prefix="rocm_accel-") as scratch,
        Child(prebuild.variables_for(architecture, Path(scratch)) if arguments.arch else {}) as child,
    ):
        results["failed"] += _failures(child, seconds, to_do, install)
    results["built"] = sorted(set(install.built_modules()) - before)
    results["folder"] = str(install.jit_folder())
    return None


def _failures(child: Child, seconds: float, to_do: list[list[steps.Step]], install: Install) -> list[_Row]:
    """Takes each op's steps, and gives a row for each cause of failure."""
    try:
        child.call(seconds, prebuild.load_core)
    except ChildFailed as failure:
        return [{"step": "importing AITER", "failure": _cause(failure)}]
    by_cause: dict[str, list[str]] = {}
    logs: dict[str, str] = {}
    for of_one_op in to_do:
        for name, (cause, log) in _failures_of_op(child, seconds, of_one_op, install).items():
            by_cause.setdefault(cause, []).append(name)
            logs.setdefault(cause, f"\nfull log: {log}" if log else "")
    return [{"step": "\n".join(names), "failure": cause + logs[cause]} for cause, names in by_cause.items()]


def _failures_of_op(
    child: Child, seconds: float, to_do: list[steps.Step], install: Install
) -> dict[str, builds.Failure]:
    """Gives the failures by the name of the module or the step."""
    before = install.built_modules()
    failed: dict[str, builds.Failure] = {}
    for step in (progress := tqdm(to_do, leave=False, disable=None)):
        progress.set_description(str(step))
        try:
            failed |= child.call(seconds, steps.build, step)
        except ChildFailed as failure:
            failed[str(step)] = builds.Failure(_cause(failure), None)
        # The compiler's errors do not count once it has built a module. Any other would recur in each step.
        signs = [it for it in failed.values() if not it.log or install.built_modules() == before]
        if len(signs) >= _ENOUGH_FAILURES and len({it.cause for it in signs}) == 1:
            return {**failed, f"and so the rest of {step.op} was not tried": signs[0]}
    return failed


def _cause(failure: ChildFailed) -> str:
    return f"{failure}; {BUILD_VARIABLE} gives it longer" if failure.how == "hung" else str(failure)


def _as_text(results: dict[str, Any]) -> str:
    lines = []
    if results["not_built_because"]:
        lines.append(f"Nothing was built. {results['not_built_because']}")
    elif results["built"]:
        lines += [f"Built in {results['folder']}:", *(f"  {module}" for module in results["built"])]
    elif not results["failed"]:
        lines.append(f"AITER's modules in {results['folder']} were all built already.")
    lines += [f"Left out {op}: {reason}." for op, reason in results["left_out"].items()]
    if backends := sorted({backend for step in results["warmed"] for backend in step["backends"]}):
        lines.append(f"Filled the caches with {len(results['warmed'])} calls, on {', '.join(backends)}.")
    if results["failed"]:
        rows = [(row["step"], row["failure"]) for row in results["failed"]]
        lines.append(format_table(("failed step", "failure"), rows))
    return "\n".join(lines)

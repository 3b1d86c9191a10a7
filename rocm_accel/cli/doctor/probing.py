"""Trying torch, the hosts, the back ends and a model, in a child process. Its answers are plain data."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from rocm_accel import registry, report
from rocm_accel.adapters.megatron import ROPE_MODULE
from rocm_accel.adapters.transformers import HOST as TRANSFORMERS
from rocm_accel.cli.verify import checks
from rocm_accel.cli.warmup.steps import compiled_kernels
from rocm_accel.libraries.aiter import builds
from rocm_accel.measuring import session, workloads
from rocm_accel.measuring.workloads import tracing
from rocm_accel.registry import DIRECT, HOST_BACKEND
from rocm_accel.reporting.findings import Finding
from rocm_accel.routing import verdicts
from rocm_accel.settings import Settings
from rocm_accel.system import devices
from rocm_accel.system.child_process import Child, ChildFailed
from rocm_accel.system.errors import summary

_SECONDS = 300.0
#: Apex is judged by its files, because importing it can start a build.
_ENTRIES = {
    "transformers": "transformers.modeling_utils",
    "peft": "peft",
    "transformer_engine": "transformer_engine.pytorch",
    "megatron": ROPE_MODULE,
}
_NOT_REACHED = "the settings leave this op alone, or the model uses an implementation that we do not route"


def torch_facts() -> dict[str, Any]:
    device = session.best_device()
    name, machine = session.machine()
    return {
        "device": name,
        "gpus": torch.cuda.device_count(),
        "platform": devices.platform(device),
        "build": "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu",
        "dtype": str(session.best_dtype(device)).removeprefix("torch."),
        "machine": machine,
        "verify_failures": verdicts.verify_failures(machine),
        "findings": list(_findings(device)),
    }


def _findings(device: torch.device) -> Iterator[Finding]:
    if devices.platform(device) == "rocm":
        for op in registry.OPS:
            for name in registry.op(op).backends:
                if findings := getattr(registry.backend(op, name), "findings", None):
                    yield from findings(device)
    usable = {op: kernels for op, kernels in compiled_kernels().items() if not kernels.refusals(device)}
    if missing := [op for op, kernels in usable.items() if not kernels.is_built()]:
        message = f"AITER's modules for {', '.join(missing)} are not built, so they are not used"
        yield Finding("advice", "aiter-unbuilt", message, builds.BUILD_REMEDY)


def host_row(child: Child, name: str, row: dict[str, Any]) -> dict[str, Any]:
    """Gives the row as it is once the host has been imported."""
    if name not in _ENTRIES or row["state"] != "waiting":
        return row
    try:
        answer = child.call(_SECONDS, _imported, name)
    except ChildFailed as failure:
        answer = f"importing it failed ({failure}): reinstall it"
    return {**row, "state": "broken", "reason": answer} if isinstance(answer, str) else answer


def _imported(host: str) -> dict[str, Any] | str:
    """Gives the host's row, or why its import failed and what to do."""
    with session.enabled():
        try:
            importlib.import_module(_ENTRIES[host])
        except Exception as error:
            return _blame(host, error)
        return report().to_dict()["hosts"][host]


def _blame(host: str, error: BaseException) -> str:
    """Names the package that raised first, since a host may hide that error behind its own."""
    while error.__cause__ is not None:
        error = error.__cause__
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # A package's own code is at its top level. Functions of torch, say, may only have been given bad input.
    modules = [frame.f_globals.get("__name__", "") for frame in frames if frame.f_code.co_name == "<module>"]
    packages = [name.partition(".")[0] for name in modules]
    culprit = next((name for name in reversed(packages) if name not in sys.stdlib_module_names), host)
    if culprit != host:
        remedy = f"reinstall {culprit} to match this torch, or uninstall it if you do not use it"
        return f"importing it failed inside {culprit} ({summary(error)}): {remedy}"
    needed = (error.name or host).partition(".")[0] if isinstance(error, ImportError) else host
    remedy = "reinstall it" if needed == host else f"install the version of {needed} that it needs"
    return f"importing it failed ({summary(error)}): {remedy}"


def backend_rows(child: Child, dtype: str) -> list[dict[str, Any]]:
    """Tries each back end on one ordinary call, both ways, against float64."""
    rows = [
        checks.Row(op, name, next(iter(registry.cases(op).CASES)), dtype)
        for op in registry.all_ops()
        for name in registry.op(op).backends
    ]
    found = []
    for row, survey in zip(rows, child.call(_SECONDS, checks.survey, rows), strict=True):
        if survey.outcome is None and row.backend == "hub":
            state, reason = "untried", "it downloads its kernels: rocm-accel verify --backend hub tries it"
        else:
            outcome = survey.outcome or checks.run_in(child, row, _SECONDS, heeds_verify=True)
            state = {"passed": "usable", "failed": "failed"}.get(outcome.status, "unusable")
            reason = outcome.detail or ""
            if state == "usable" and survey.only_when_named:
                reason = "only when named, or by a plan"
        found.append({"op": row.op, "backend": row.backend, "state": state, "reason": reason or None})
    return found


def model_routes(child: Child, name: str, settings: Settings) -> dict[str, Any]:
    """Makes a model's calls with random tensors. An op that is not traced is tried at the model's sizes."""
    every_job = workloads.list_jobs(child, [name])
    jobs = [
        job for job in every_job if job.host == (TRANSFORMERS if job.op in tracing.TRACED_OPS else DIRECT)
    ]
    untraced = sorted({job.op for job in jobs} - {*tracing.TRACED_OPS})
    model = {"name": name, **child.call(_SECONDS, tracing.describe, name), "untraced": untraced, "calls": []}
    settings = settings._replace(anywhere=True, strict=False, disposable=True)
    for job in tqdm(jobs, leave=False, disable=None):
        try:
            routes = child.call(_SECONDS, workloads.routes_of, job, settings)
        except ChildFailed as failure:
            routes = [("unknown", (f"it could not be tried: {failure}",))]
        for backend, why in routes or [(HOST_BACKEND, (_NOT_REACHED,))]:
            model["calls"].append({"op": job.op, "case": job.label, "backend": backend, "reasons": [*why]})
    return model

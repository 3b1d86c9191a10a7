"""Asking torch, the hosts and the back ends, in a child process. Its answers are plain data."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from rocm_accel import devices, registry, report
from rocm_accel.benchmarks import session
from rocm_accel.child_process import Child, ChildFailed
from rocm_accel.cli.verify import checks
from rocm_accel.libraries import aotriton_install
from rocm_accel.libraries.aiter import installation
from rocm_accel.ops.attention.backends.aiter_triton import why_no_config
from rocm_accel.ops.attention.backends.aotriton import ALWAYS_SUPPORTED, EXPERIMENTAL_SWITCH, torch_prefers_ck
from rocm_accel.ops.attention.backends.aten import torch_accepts
from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.reasons import Reason
from rocm_accel.routing import verdicts

_SECONDS = 300.0
#: Apex is judged by its files, because importing it can start a build.
_ENTRIES = {"transformers": "transformers.modeling_utils", "transformer_engine": "transformer_engine.pytorch"}


def torch_facts() -> dict[str, Any]:
    device = session.best_device()
    name, machine = session.machine()
    facts: dict[str, Any] = {
        "device": name,
        "gpus": torch.cuda.device_count(),
        "platform": devices.platform(device),
        "build": "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu",
        "dtype": str(session.best_dtype(device)).removeprefix("torch."),
        "machine": machine,
        "bars": verdicts.verify_failures(machine),
    }
    if facts["platform"] == "rocm":
        architecture, aotriton = devices.architecture(device), aotriton_install.find()
        x = torch.empty(1, 8, 1, 64, dtype=torch.float16, device=device)
        is_offered = torch_accepts(AttentionCall(x, x, x, 1.0).kind(), flash=True)
        facts["prefers_ck"] = torch_prefers_ck()
        if aotriton and not aotriton.has_images(architecture):
            facts["images_missing_from"] = str(aotriton.folder / "aotriton.images")
        if aotriton and not is_offered and architecture not in ALWAYS_SUPPORTED:
            facts["switch_needed"] = EXPERIMENTAL_SWITCH
        if not isinstance(aiter := installation.find(), Reason):
            facts["no_attention_config"] = why_no_config(aiter.folder / "ops/triton/configs", architecture)
    return facts


def host_row(child: Child, name: str, row: dict[str, Any]) -> dict[str, Any]:
    """The row as it is once the host has been imported."""
    if name not in _ENTRIES or row["state"] != "waiting":
        return row
    try:
        return child.call(_SECONDS, _imported, name)
    except ChildFailed as failure:
        return {**row, "state": "broken", "reason": f"importing it failed ({failure}): reinstall it"}


def _imported(host: str) -> dict[str, Any]:
    with session.enabled():
        importlib.import_module(_ENTRIES[host])
        return report().to_dict()["hosts"][host]


def backend_rows(child: Child, dtype: str) -> list[dict[str, Any]]:
    """Each back end on one ordinary call, both ways, against float64."""
    rows = [
        checks.Row(op, name, next(iter(registry.cases(op).CASES)), dtype)
        for op in registry.OPS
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

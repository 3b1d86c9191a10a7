"""``doctor --model``: the routes of a model's calls, found by making them with random tensors."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm

from rocm_accel.adapters.transformers import HOST as TRANSFORMERS
from rocm_accel.benchmarks import workloads
from rocm_accel.child_process import Child, ChildFailed
from rocm_accel.settings import HOST, Settings

_SECONDS = 300.0


def describe(child: Child, name: str, settings: Settings) -> dict[str, Any]:
    jobs = [job for job in workloads.list_jobs(child, [name]) if job.host == TRANSFORMERS]
    model = {"name": name, **child.call(_SECONDS, _summary, name), "calls": []}
    settings = settings._replace(anywhere=True, strict=False, disposable=True)
    for job in tqdm(jobs, leave=False, disable=None):
        try:
            routes = child.call(_SECONDS, workloads.routes_of, job, settings)
        except ChildFailed as failure:
            routes = [("unknown", (f"it could not be tried: {failure}",))]
        unrouted = f"the model uses {model['attention']!r}, or the settings leave this op alone"
        for backend, reasons in routes or [
            (HOST, (unrouted if job.op == "attention" else "by the settings",))
        ]:
            model["calls"].append(
                {"op": job.op, "case": job.label, "backend": backend, "reasons": [*reasons]}
            )
    return model


def _summary(name: str) -> dict[str, Any]:
    trace, notes = workloads.trace_of(name), []
    if trace.failure:
        notes.append(
            f"without weights its forward pass ended early, so calls may be missing: {trace.failure}"
        )
    if not trace.rope and not trace.failure:
        notes.append("no RoPE is routed: it calls no function of its module that takes cos and sin")
    if not trace.attention and not trace.failure:
        notes.append("no attention is routed: it does not use transformers' attention registry")
    return {
        "type": trace.config.model_type,
        "attention": str(trace.config._attn_implementation),
        "notes": notes,
    }

"""``doctor --model``: the routes of a model's calls, found by making them with random tensors.

An op whose calls are not traced is tried through its public function, at the model's sizes.
"""

from __future__ import annotations

from typing import Any

from tqdm import tqdm

from rocm_accel.adapters.transformers import HOST as TRANSFORMERS
from rocm_accel.measuring import workloads
from rocm_accel.registry import DIRECT, HOST_BACKEND
from rocm_accel.settings import Settings
from rocm_accel.system.child_process import Child, ChildFailed

_SECONDS = 300.0
_NOT_REACHED = "the settings leave this op alone, or the model uses an implementation that we do not route"


def describe(child: Child, name: str, settings: Settings) -> dict[str, Any]:
    every_job = workloads.list_jobs(child, [name])
    summary, traced_ops = child.call(_SECONDS, workloads.summary_of, name)
    jobs = [job for job in every_job if job.host == (TRANSFORMERS if job.op in traced_ops else DIRECT)]
    untraced = sorted({job.op for job in jobs} - {*traced_ops})
    model = {"name": name, **summary, "untraced": untraced, "calls": []}
    settings = settings._replace(anywhere=True, strict=False, disposable=True)
    for job in tqdm(jobs, leave=False, disable=None):
        try:
            routes = child.call(_SECONDS, workloads.routes_of, job, settings)
        except ChildFailed as failure:
            routes = [("unknown", (f"it could not be tried: {failure}",))]
        for backend, reasons in routes or [(HOST_BACKEND, (_NOT_REACHED,))]:
            model["calls"].append(
                {"op": job.op, "case": job.label, "backend": backend, "reasons": [*reasons]}
            )
    return model

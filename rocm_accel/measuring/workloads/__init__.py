"""The hosts' calls as a model would make them, for ``tune``, ``warmup`` and ``doctor --model``.

A command's own process only lists jobs. Its child traces the model and runs them.
"""

from __future__ import annotations

import functools
import importlib.util
from typing import NamedTuple

import torch

from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Work
from rocm_accel.measuring.workloads import direct, megatron, replay, tracing
from rocm_accel.measuring.workloads.description import Workload
from rocm_accel.reporting.reasons import UsageError
from rocm_accel.routing import counts
from rocm_accel.routing.samples import Inputs, ModelShape
from rocm_accel.settings import Settings
from rocm_accel.system.child_process import START_SECONDS, Child, ChildFailed

_TRAINING_LENGTHS, _TINY_LENGTHS = (256, 1024, 4096), (16, 64)


class Job(NamedTuple):
    """A workload as the parent process knows it."""

    #: None stands for a Llama.
    model: str | None
    small: bool
    dtype: torch.dtype
    number: int
    host: str
    op: str
    label: str

    def workload(self) -> Workload:
        return _workloads(self.model, self.small)[self.number]

    def work(self, widen: bool = False) -> Work:
        """Every contender gets the same values."""
        return self.workload().make(Inputs(session.best_device(), self.dtype, seed=0, widen=widen))


def list_jobs(child: Child, models: list[str], small: bool = False, dtype: str | None = None) -> list[Job]:
    """Lists each model's calls through every installed host, and through the public ops."""
    jobs = []
    for model in dict.fromkeys(models) or [None]:
        try:
            jobs += child.call(START_SECONDS, _jobs, model, small, dtype)
        except ChildFailed as failure:
            if model is None:
                raise
            raise UsageError(f"cannot load {model!r}: {failure}") from None
    return jobs


def routes_of(job: Job, settings: Settings) -> list[tuple[str, tuple[str, ...]]]:
    """Runs the job once, and gives each back end that ran with the reasons ahead of it."""
    before = set(counts.snapshot())
    with session.under(settings):
        job.work()()
    return [(route.backend, route.reasons) for route in counts.snapshot() if route not in before]


def _jobs(model: str | None, small: bool, dtype_name: str | None = None) -> list[Job]:
    device = session.best_device()
    dtype = getattr(torch, dtype_name) if dtype_name else session.best_dtype(device)
    small = small or device.type == "cpu"
    # Many configs say float32 for models that nobody runs in it.
    if not dtype_name and model and dtype == torch.bfloat16 and tracing.of(model).dtype == torch.float16:
        dtype = torch.float16
    return [Job(model, small, dtype, n, *workload[:3]) for n, workload in enumerate(_workloads(model, small))]


@functools.cache
def _workloads(model: str | None, small: bool) -> list[Workload]:
    lengths = _TINY_LENGTHS if small else _TRAINING_LENGTHS
    trace = tracing.of(model) if importlib.util.find_spec("transformers") else None
    shape = trace.shape() if trace and model else ModelShape()
    return [
        *(replay.workloads(trace, lengths) if trace else ()),
        *megatron.workloads(shape, lengths),
        *direct.workloads(shape.shrunk() if small else shape, lengths),
    ]

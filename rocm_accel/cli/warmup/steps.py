"""The sample calls that make AITER build every module that a job can need."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch

from rocm_accel import registry
from rocm_accel.libraries.aiter import builds, prebuild
from rocm_accel.libraries.aiter.hip import HipKernels
from rocm_accel.routing import samples

#: These lie on either side of 16 and 128, at which AITER moves between its CK and assembly modules.
_TOKENS = (16, 144)


class Step(NamedTuple):
    op: str
    case: str
    dtype: str
    #: The options are "dropout" and "deterministic". Each picks other modules.
    options: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.op}: {', '.join((self.case, self.dtype, *self.options))}"


def compiled_kernels() -> dict[str, HipKernels]:
    ops = (op for op in registry.OPS if "aiter" in registry.op(op).backends)
    return {op: registry.backend(op, "aiter").kernels for op in ops}


def steps(op: str, skipped: Collection[str]) -> Iterator[Step]:
    limits, inputs = registry.backend(op, "aiter").limits, samples.Inputs(torch.device("cpu"), torch.bfloat16)
    for name, case in registry.cases(op).CASES.items():
        kinds = [call.kind() for call in case.shrunk().sample(inputs, _TOKENS[0]).calls]
        if any(map(limits.broken_by, kinds)):
            continue
        dropout = ("", "dropout") if hasattr(case, "dropout") else ("",)
        deterministic = ("", "deterministic") if hasattr(kinds[0], "determinism") else ("",)
        for dtype, *options in product(("bfloat16", "float16"), dropout, deterministic):
            if not {dtype, *options} & {*skipped}:
                yield Step(op, name, dtype, tuple(filter(None, options)))


def build(step: Step) -> dict[str, builds.Failure]:
    """Runs in a child process. Gives the modules that this step was the first to find broken."""
    prebuild.load_core()
    known = set(builds.failures)
    backend = registry.backend(step.op, "aiter")
    case: Any = registry.cases(step.op).CASES[step.case].shrunk()
    if hasattr(case, "dropout"):
        case = dataclasses.replace(case, dropout="dropout" in step.options)
    # Should a version launch without asking for its module, its kernel must find memory that it can read.
    device = torch.device("cuda" if torch.version.hip and torch.cuda.is_available() else "cpu")
    torch.use_deterministic_algorithms("deterministic" in step.options)
    try:
        for tokens in _TOKENS:
            sample = case.sample(samples.Inputs(device, getattr(torch, step.dtype)), tokens)
            for call in sample.calls:
                backend.prepare(call.kind())
            with prebuild.without_launching():
                sample.results(backend)
    finally:
        torch.use_deterministic_algorithms(False)
    return {module: failure for module, failure in builds.failures.items() if module not in known}

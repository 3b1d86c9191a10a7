"""Each op's timed sample cases, routed as a call of its public function is."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from rocm_accel import registry
from rocm_accel.measuring.timing import Work
from rocm_accel.measuring.workloads.description import Workload, with_backward
from rocm_accel.registry import DIRECT
from rocm_accel.routing import router
from rocm_accel.routing.samples import Case, Inputs, ModelShape

#: A small batch generates so few tokens in a step. They take tiles that a training length may not reach.
_FEW_TOKENS = 16


def workloads(model: ModelShape, lengths: Sequence[int]) -> list[Workload]:
    return [
        Workload(DIRECT, op, f"{name}, {length} tokens long", functools.partial(work, op, case, length))
        for op in registry.OPS
        for name, case in registry.cases(op).timed(model).items()
        for length in sorted({*lengths, _FEW_TOKENS} if registry.op(op).tiled_kernels else lengths)
    ]


def work(op: str, case: Case, length: int, inputs: Inputs) -> Work:
    sample = case.sample(inputs, length)
    leaves = [x.detach() for x in sample.inputs.values()]

    def forward() -> Sequence[Tensor]:
        backend = router.choose(DIRECT, op, sample.calls).backend
        return sample.reference(*leaves) if backend is None else sample.run(backend, *leaves)

    return with_backward(forward, leaves, inputs)

"""What norms and gated activations share. They treat each row by itself."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries import row_layout, triton_runtime
from rocm_accel.reporting.reasons import Reason, opt_in
from rocm_accel.routing.backend import Backend, Backward, Forward, Recording, Wanted
from rocm_accel.routing.op import Baseline
from rocm_accel.running import binding

_MAX_AXES = 4


class RowwiseBackend(Backend[Any, Any]):
    """Calls reach it with at most four axes."""

    #: The op's name in the registry.
    op: str

    def recording(self, call: Any, wanted: Wanted) -> Recording:
        return Recording(watched_op=self.op)


class TritonBackend(RowwiseBackend):
    """It runs our own kernels through the op's ``triton_launch``, which imports Triton and so loads late."""

    def refusals(self, kind: Any, baseline: Baseline) -> list[Reason]:
        dtypes = tuple(field for field in kind if isinstance(field, torch.dtype))
        slower = [opt_in("Triton's interpreter is slower than PyTorch")] * triton_runtime.is_interpreted()
        return (triton_runtime.refusals(kind.device, dtypes) or self.limits.broken_by(kind)) + slower

    def check_call(self, call: Any) -> Reason | None:
        return row_layout.why_too_large(call[0])

    def bind_forward(self, call: Any, wanted: Wanted) -> Forward:
        return self._launches().bind_forward(call)

    def bind_backward(self, call: Any, grads: Sequence[Any], wanted: Wanted) -> Backward:
        return self._launches().bind_backward(call, grads[0], wanted)

    def _launches(self) -> Any:
        return importlib.import_module(f"rocm_accel.ops.{self.op}.backends.triton_launch")


def bind_rows(backend: RowwiseBackend, call: Any) -> binding.Run:
    """Merges the leading axes of a call that has more than four."""
    if call[0].ndim <= _MAX_AXES:
        return binding.bind(backend, call)
    call_type, form = type(call), call.form

    def run(*tensors: Any) -> Tensor:
        merged = (x if x is None or x.ndim == 1 else x.flatten(0, -_MAX_AXES) for x in tensors)
        return binding.run_on(backend, call_type(*merged, form)).view(*tensors[0].shape[:-1], -1)

    return run

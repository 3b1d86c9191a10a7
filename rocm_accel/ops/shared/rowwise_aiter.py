"""What the back ends over AITER's norms and activations share. Its kernels take only dense matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel import registry
from rocm_accel.libraries.aiter import builds
from rocm_accel.libraries.aiter.hip import HipKernels
from rocm_accel.libraries.aiter.sources import Source
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.libraries.offsets import MAX_OFFSET
from rocm_accel.ops.shared.rowwise import RowwiseBackend
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing import router
from rocm_accel.routing.backend import Backward, Wanted
from rocm_accel.routing.op import Baseline

#: They launch a block for each row, and HIP counts a launch's threads in 32 bits.
_MAX_ROWS = 2**22


class RowOrder(NamedTuple):
    """A tensor's leading axes in their order in memory, so that transposed heads need no copy."""

    axes: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor) -> RowOrder:
        axes = sorted(range(x.ndim - 1), key=torch.empty_like(x, device="meta").stride, reverse=True)
        return cls((*axes, x.ndim - 1), tuple(x.shape[axis] for axis in axes))

    def to_matrix(self, x: Tensor) -> Tensor:
        return dense(x.permute(self.axes).reshape(-1, x.shape[-1]))

    def from_matrix(self, matrix: Tensor) -> Tensor:
        # It is detached, because autograd forbids changing a view that a Function has returned.
        return matrix.view(*self.sizes, -1).movedim(tuple(range(len(self.axes))), self.axes).detach()


def dense(x: Tensor) -> Tensor:
    """Makes it contiguous and aligned for 16-byte loads. torch lets a single row have any row stride."""
    is_dense = x.is_contiguous() and x.stride(0) == x[0].numel() and not x.data_ptr() % 16
    return x.detach() if is_dense else x.detach().clone(memory_format=torch.contiguous_format)


class _AiterBackend(RowwiseBackend):
    def check_call(self, call: Any) -> Reason | None:
        x = call[0]
        if x.nbytes > MAX_OFFSET or x.numel() // x.shape[-1] >= _MAX_ROWS:
            return unsupported("too large for its 32-bit offsets or its launch grid")
        return None

    def bind_backward(self, call: Any, grads: Sequence[Any], wanted: Wanted) -> Backward:
        """Most of AITER's kernels have no backward. Ours needs only the inputs, so it fits any forward."""
        ours = registry.backend(self.op, "triton")
        if router.refusals(ours, [call.kind()], Baseline.UNFUSED, False):
            ours = registry.backend(self.op, "torch")
        return ours.bind_backward(call, grads, wanted)


class AiterHipBackend(_AiterBackend):
    kernels: HipKernels
    truncation_remedy = builds.TRUNCATION_REMEDY

    def refusals(self, kind: Any, baseline: Baseline) -> list[Reason]:
        return (
            self.kernels.refusals(kind.device) or self.limits.broken_by(kind) or self.kernels.why_not_built()
        )

    def hazard(self, kind: Any) -> Hazard:
        # It picks a kernel by width, so one width's trial does not clear another.
        return self.kernels.hazard(kind[1:])


class AiterTritonBackend(_AiterBackend):
    source: Source

    def refusals(self, kind: Any, baseline: Baseline) -> list[Reason]:
        return self.source.refusals(kind.device, (kind.dtype,)) or self.limits.broken_by(kind)

    def hazard(self, kind: Any) -> Hazard | None:
        return self.source.hazard()

"""AITER's Triton grouped products, with our kernels around them.

``nptgmm`` is never used, since it leaves the gradient of an expert with no tokens unwritten.
"""

from __future__ import annotations

from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.aiter.installation import Trait
from rocm_accel.libraries.aiter.sources import Installed
from rocm_accel.libraries.binding import bind
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.ops.experts import OP
from rocm_accel.ops.experts.backends.triton_backend import TritonExperts
from rocm_accel.ops.experts.call import ExpertsKind, is_transposed
from rocm_accel.ops.experts.groups import Groups
from rocm_accel.ops.shared.precision import HALVES
from rocm_accel.reporting.reasons import Reason
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline

#: Every release has tiles for these. Its own are too large for the shared memory of some others.
_TUNED_BY_AITER = ("gfx942", "gfx950")
_MODEST_TILES = {
    "BLOCK_SIZE_M": 64,
    "BLOCK_SIZE_K": 64,
    "BLOCK_SIZE_N": 128,
    "GROUP_SIZE": 1,
    "num_stages": 2,
}
#: The result is bf16 unless ``preferred_element_type`` says otherwise, whatever the inputs are.
_PASSED = ("lhs", "rhs", "group_sizes", "preferred_element_type", "config")
#: ``gmm`` waits for the GPU to count its tiles, and raises if all tokens are skipped.
_COUNTS_TILES = Trait(until=(0, 1, 16))


class AiterTritonExperts(TritonExperts):
    # With a side of 1, its check of the layout cannot tell a matrix from its transpose.
    limits = Limits(HALVES, OP.select("a width of 1"))

    def __init__(self) -> None:
        self._source = Installed("aiter.ops.triton.gmm", having="ptgmm")

    def refusals(self, kind: ExpertsKind, baseline: Baseline) -> list[Reason]:
        return self._source.refusals(kind.device, (kind.dtype,)) or self.limits.broken_by(kind)

    def hazard(self, kind: ExpertsKind) -> Hazard | None:
        return self._source.hazard()

    def prepare(self, kind: ExpertsKind) -> None:
        module = self._source.load()
        gmm = _mended_gmm(module, self._source.has(_COUNTS_TILES))
        self._gmm = bind(SimpleNamespace(gmm=gmm), "gmm", (*_PASSED, "existing_out"))
        self._ptgmm, self._get_config = bind(module, "ptgmm", _PASSED), module.get_config

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, gather: bool) -> Tensor:
        slots, (experts, n, k) = groups.order.numel(), weight.shape
        # It leaves the skipped rows unwritten, and raises if there are no rows at all.
        out = x.new_zeros((slots, n))
        if not slots:
            return out
        with torch.cuda.device(x.get_device()):
            self._gmm(
                lhs=_row_major(self.gather(x, groups) if gather else x),
                rhs=_row_major(weight.mT) if is_transposed(weight) else _row_major(weight).mT,
                existing_out=out,
                **self._arguments("gmm", x, groups, (slots, k, n, experts)),
            )
        if bias is not None:
            out += functional.pad(bias, (0, 0, 0, 1))[groups.expert_of_each_row()]
        return out if gather else groups.unsorted(out)

    def weight_gradient(self, left: Tensor, right: Tensor, groups: Groups) -> Tensor:
        slots, experts, k, n = groups.order.numel(), groups.experts, left.shape[1], right.shape[1]
        if not slots:
            return left.new_zeros((experts, k, n))
        arguments = self._arguments("ptgmm", left, groups, (slots, k, n, experts))
        with torch.cuda.device(left.get_device()):
            return self._ptgmm(lhs=_row_major(left).T, rhs=_row_major(right), **arguments)

    def _arguments(self, kernel: str, x: Tensor, groups: Groups, sizes: tuple[int, ...]) -> dict[str, Any]:
        target = triton_runtime.target(x.device)
        tiles = self._get_config(kernel, *sizes) if target.architecture in _TUNED_BY_AITER else _MODEST_TILES
        return {
            # This is a new int32 tensor, since AITER misreads strided sizes, and older releases refuse int64.
            "group_sizes": groups.bounds.diff(),
            "preferred_element_type": x.dtype,
            "config": {**tiles, "GRID_DIM": target.compute_units},
        }


def _mended_gmm(module: ModuleType, counts_tiles: bool) -> FunctionType:
    """A copy of ``gmm`` with its faulty helpers replaced. AITER's module stays as it is."""

    def whole_grid(n: int, block_m: int, block_n: int, group_sizes: Tensor, grid_dim: int) -> tuple[int]:
        return (grid_dim,)

    def transposition(lhs: Tensor, rhs: Tensor, out: Tensor) -> tuple[bool, int]:
        # Newer releases refuse a square row-major weight, such as gpt-oss's down projection, as ambiguous.
        return rhs.stride(1) == 1, max(rhs.stride()[1:])

    namespace = {**vars(module), "get_gmm_transposition": transposition}
    if counts_tiles:
        namespace["_gmm_grid"] = whole_grid
    return FunctionType(module.gmm.__code__, namespace, argdefs=module.gmm.__defaults__)


def _row_major(tensor: Tensor) -> Tensor:
    """It compares every stride, even that of an axis of length 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)

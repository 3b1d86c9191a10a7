"""Our own kernels, which cast, mask, scale and add in registers, and so read each wide tensor once."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from rocm_accel.libraries import row_layout, triton_runtime
from rocm_accel.libraries.row_layout import block_count, power_of_two
from rocm_accel.libraries.tile import Tile
from rocm_accel.libraries.triton_runtime import Launch, Target, launch
from rocm_accel.ops.lora import OP
from rocm_accel.ops.lora.backends.base import LoraBackend
from rocm_accel.ops.lora.call import LoraCall, LoraKind
from rocm_accel.ops.shared.precision import UP_TO_SINGLE
from rocm_accel.reporting.reasons import Reason, opt_in
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline

#: These are the tiles of ``narrow`` and of ``widen``. The first one's ``n`` and the second one's ``k`` are
#: the most ranks that a product takes.
_ON_NVIDIA = Tile(m=64, n=64, k=128, warps=4, stages=3), Tile(m=64, n=64, k=32, warps=4, stages=1)
#: Making pieces takes time, which more rows share.
_PIECES_ON_NVIDIA = Tile(m=128, n=64, k=64, warps=4, stages=3)
#: With these no register spills, on waves of 64 and on waves of 32.
_ON_AMD = {
    64: (Tile(m=128, n=32, k=64, warps=2, stages=1), Tile(m=64, n=64, k=32, warps=4, stages=1)),
    32: (Tile(m=64, n=32, k=32, warps=8, stages=1), Tile(m=64, n=64, k=16, warps=8, stages=1)),
}
#: A sum is split until each compute unit has this many programs, or its parts have only this many terms.
_PROGRAMS_PER_UNIT, _FEWEST_TERMS = 2, 256
#: Three bf16 pieces make up an fp32 value, and a block has a power of two of them.
_PIECES = 4


class TritonLora(LoraBackend):
    limits = Limits(UP_TO_SINGLE, OP.select("fp32 throughout"))

    def refusals(self, kind: LoraKind, baseline: Baseline) -> list[Reason]:
        dtypes = kind.dtype, kind.adapter_dtype, kind.precision, kind.result
        slower = [opt_in("Triton's interpreter is slower than PyTorch")] * triton_runtime.is_interpreted()
        return (triton_runtime.refusals(kind.device, dtypes) or self.limits.broken_by(kind)) + slower

    def check_call(self, call: LoraCall) -> Reason | None:
        return row_layout.why_too_large(call.x)

    def narrow(
        self,
        wide: Tensor,
        keep: Tensor | None,
        thin: Tensor,
        factor: float,
        precision: torch.dtype,
        by_column: bool = False,
    ) -> Tensor:
        (rows, terms), rank = wide.shape, thin.shape[1]
        target = triton_runtime.target(wide.device)
        parts, span, product = _split(target, rows, terms, precision)
        if product == "pieces":
            # Otherwise AMD's compiler would transpose the pieces element by element.
            thin = thin.T.contiguous().T
        # Atomic sums would differ from run to run.
        shape = (rank, rows) if by_column else (rows, rank)
        out = wide.new_empty((parts, *shape) if parts > 1 else shape, dtype=torch.float32)
        strides = wide.stride(), _strides(keep), thin.stride(), (1, rows) if by_column else (rank, 1)
        launch(_narrow, (wide, keep, thin, out), strides, span, factor, product)
        out = out.sum(0) if parts > 1 else out
        return out.T if by_column else out

    def widen(
        self,
        base: Tensor,
        low: Tensor,
        thin: Tensor,
        bias: Tensor | None,
        keep: Tensor | None,
        factor: float,
        precision: torch.dtype,
    ) -> Tensor:
        rows, out = base.reshape(-1, base.shape[-1]), base.new_empty(base.shape)
        pointers = rows, low.contiguous(), thin, bias if bias is None else bias.contiguous(), keep, out
        launch(_widen, pointers, (rows.stride(), thin.stride(), _strides(keep)), factor, precision)
        return out


@functools.lru_cache(256)
def _split(target: Target, rows: int, terms: int, precision: torch.dtype) -> tuple[int, int, str]:
    """Gives the number of parts of a long sum, the terms in each, and the kernel's kind of product."""
    product = _product(precision)
    tile = _narrow_tile(target, product)
    programs = _PROGRAMS_PER_UNIT * target.compute_units * (2 if product == "pieces" else 1)
    parts = max(min(programs // block_count(rows, tile.m), terms // _FEWEST_TERMS), 1)
    span = block_count(terms, parts * tile.k) * tile.k
    return block_count(terms, span), span, product


def _narrow(target: Target, wide: Tensor, keep: Any, thin: Tensor, out: Tensor, *options: Any) -> Launch:
    (strides, span, factor, product), (rows, terms), rank = options, wide.shape, thin.shape[1]
    tile = _narrow_tile(target, product)
    names = (
        "wide_row",
        "wide_term",
        "keep_row",
        "keep_term",
        "thin_term",
        "thin_rank",
        "out_row",
        "out_rank",
    )
    pieces = _PIECES if product == "pieces" else 1
    block_rank = _block_rank(rank, tile.n // pieces)
    arguments = dict(zip(names, sum(strides, ()), strict=True)) | {"PRODUCT": product, "PIECES": pieces}
    arguments |= {"rows": rows, "terms": terms, "span": span, "factor": factor, "RANK": rank}
    arguments |= {"BLOCK_ROWS": tile.m, "BLOCK_TERMS": tile.k, "BLOCK_RANK": block_rank}
    programs = block_count(terms, span) * block_count(rows, tile.m) * block_count(rank, block_rank)
    return Launch("triton_kernels:narrow", programs, tile.warps, arguments, {"num_stages": tile.stages})


def _widen(target: Target, base: Tensor, low: Tensor, *others: Any) -> Launch:
    (strides, factor, precision), (rows, columns), rank = others[-3:], base.shape, low.shape[1]
    tile = _tiles(target)[1]
    names = ("base_row", "base_column", "thin_rank", "thin_column", "keep_row", "keep_column")
    arguments = dict(zip(names, sum(strides, ()), strict=True)) | {"PRODUCT": _product(precision)}
    arguments |= {"rows": rows, "columns": columns, "factor": factor, "RANK": rank}
    arguments |= {
        "BLOCK_ROWS": tile.m,
        "BLOCK_COLUMNS": tile.n,
        "BLOCK_RANK": _block_rank(rank, tile.k),
    }
    programs = block_count(rows, tile.m) * block_count(columns, tile.n)
    return Launch("triton_kernels:widen", programs, tile.warps, arguments, {"num_stages": tile.stages})


def _product(precision: torch.dtype) -> str:
    # The interpreter gets bf16 wrong, and has no matrix instructions to gain from.
    is_pieced = precision is torch.float32 and not triton_runtime.is_interpreted()
    return "pieces" if is_pieced else str(precision).removeprefix("torch.")


def _narrow_tile(target: Target, product: str) -> Tile:
    return _PIECES_ON_NVIDIA if product == "pieces" and not target.is_amd else _tiles(target)[0]


def _tiles(target: Target) -> tuple[Tile, Tile]:
    return _ON_AMD[target.wave_size] if target.is_amd else _ON_NVIDIA


def _block_rank(rank: int, most: int) -> int:
    """A matrix instruction takes at least 16."""
    return max(min(power_of_two(rank), most), 16)


def _strides(keep: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if keep is None else keep.stride()

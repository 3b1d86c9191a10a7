"""The tiles of the grouped products.

They come from a rule, not from timing, so first use costs one compilation and every rank agrees.
"""

from __future__ import annotations

from typing import NamedTuple

from rocm_accel.libraries.triton_runtime import Target

#: The heights of a tile, for decoding and for all else. Each further one would be more kernels to compile.
FEW_ROWS, MANY_ROWS = 16, 128


class Tile(NamedTuple):
    """A program computes ``m x n`` results, ``k`` terms at a time, with ``stages`` loads in flight."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


def tile_rows(slots: int, experts: int) -> int:
    return FEW_ROWS if slots <= FEW_ROWS * experts else MANY_ROWS


def matmul_tile(target: Target, rows: int, element_size: int) -> Tile:
    if target.is_amd:
        return Tile(rows, 128, 128 // element_size, 8 if rows == MANY_ROWS else 4, 2)
    if rows == FEW_ROWS:
        return Tile(rows, 64, 256 // element_size, 4, 4)
    return Tile(rows, 128, 128 // element_size, 4, 3)


def weight_gradient_tile(target: Target, element_size: int) -> Tile:
    if target.is_amd:
        return Tile(128, 128, 64 // element_size, 8, 2)
    return Tile(128, 128, 128 // element_size, 4, 3)

"""The tiles of the grouped products.

They come from a rule, not from timing, so first use costs one compilation and every rank agrees.
"""

from __future__ import annotations

from typing import NamedTuple

from rocm_accel.libraries.triton_runtime import Target

#: The heights of a tile, for decoding and for all else. Each further one would be more kernels to compile.
FEW_ROWS, MANY_ROWS = 16, 128
#: How much of a row one step of a sum takes: a cache line.
_ROW_BYTES = 128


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
    k = _ROW_BYTES // element_size
    if rows == FEW_ROWS:
        # Reading the weights is all the work, so narrow tiles spread it over the compute units.
        return Tile(rows, 64, k, 4, 2) if target.is_amd else Tile(rows, 64, 2 * k, 4, 4)
    if target.is_amd:
        # At most 48 KiB of the 64 that most have. RDNA has too few registers for the wider tile.
        return Tile(rows, 256 if target.wave_size == 64 and element_size == 2 else 128, k, 8, 2)
    if target.architecture == "sm90" and element_size == 2:
        # On an H100 this is 1.3 times as fast as the next tile, but it takes 192 KiB.
        return Tile(rows, 256, k, 8, 4)
    return Tile(rows, 128, k, 8, 3)


def weight_gradient_tile(target: Target, element_size: int) -> Tile:
    if target.is_amd or element_size == 4:
        return matmul_tile(target, MANY_ROWS, element_size)
    # An expert's sum is short, so it pays that two programs share a compute unit and overlap their stores.
    return Tile(MANY_ROWS, 128, _ROW_BYTES // element_size, 4, 3)

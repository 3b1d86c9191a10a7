"""The tiles of the grouped products: for each kernel the default, and then those that ``tune`` also tries.

The defaults come from a rule, not from timing, so first use costs one compilation and every rank agrees.
"""

from __future__ import annotations

from rocm_accel.libraries.tile import Tile, Tiles
from rocm_accel.libraries.triton_runtime import Target
from rocm_accel.ops.experts import TILED_KERNELS

SHORT, MIDDLE, TALL, WEIGHT_GRADIENT = TILED_KERNELS
#: The default heights. Each further one would be more kernels to compile.
HEIGHTS = {SHORT: 16, MIDDLE: 64, TALL: 128}

# Each entry is m, n, k, warps and stages, for 16-bit elements. With few rows, reading the weights is all the
# work, so narrow tiles spread it over the compute units. AMD's fit the 64 KiB that most have.
# AITER's 256 x 256 is missing because these kernels would spill registers with it.
_INSTINCT = {
    SHORT: [(16, 64, 128, 4, 2), (16, 64, 256, 4, 2), (16, 128, 128, 4, 2), (32, 128, 128, 4, 2)],
    MIDDLE: [(64, 128, 64, 4, 2), (64, 128, 128, 8, 2), (64, 256, 64, 8, 2), (128, 128, 64, 4, 2)],
    TALL: [(128, 256, 64, 8, 2), (128, 128, 64, 4, 2), (128, 128, 128, 8, 2), (256, 128, 64, 8, 2)],
    WEIGHT_GRADIENT: [(128, 256, 64, 8, 2), (128, 128, 64, 4, 2), (256, 128, 64, 8, 2), (128, 128, 32, 4, 2)],
}
#: RDNA has too few registers for the wide tiles.
_RADEON = {
    SHORT: [(16, 64, 64, 4, 2), (16, 64, 128, 4, 2), (32, 64, 64, 4, 2)],
    MIDDLE: [(64, 128, 64, 8, 2), (64, 64, 64, 4, 2), (64, 128, 32, 4, 2)],
    TALL: [(128, 128, 64, 8, 2), (128, 128, 32, 8, 2), (128, 64, 64, 8, 2)],
    WEIGHT_GRADIENT: [(128, 128, 64, 8, 2), (128, 128, 32, 8, 2), (64, 64, 32, 4, 2)],
}
_NVIDIA = {
    SHORT: [(16, 64, 128, 4, 4), (16, 128, 64, 4, 4), (32, 128, 64, 4, 4)],
    MIDDLE: [(64, 128, 64, 4, 4), (64, 256, 64, 8, 3), (128, 128, 64, 8, 3)],
    TALL: [(128, 128, 64, 8, 3), (128, 256, 32, 8, 3), (128, 128, 64, 4, 3)],
    # An expert's sum is short, so it pays that two programs share a compute unit and overlap their stores.
    WEIGHT_GRADIENT: [(128, 128, 64, 4, 3), (128, 128, 32, 4, 4), (128, 256, 32, 8, 3)],
}
#: On an H100 this is 1.3 times as fast as the next tile, but it takes 192 KiB.
_HOPPER_TALL = (128, 256, 64, 8, 4)


def product_kernel(slots: int, experts: int) -> str:
    """Picks the lowest tile that holds an average expert's rows."""
    return next((kernel for kernel, rows in HEIGHTS.items() if slots <= rows * experts), TALL)


def height(planned: Tiles, slots: int, experts: int) -> int:
    kernel = product_kernel(slots, experts)
    return tile.m if (tile := dict(planned).get(kernel)) else HEIGHTS[kernel]


def chosen(planned: Tiles, target: Target, kernel: str, element_size: int) -> Tile:
    return dict(planned).get(kernel) or candidates(target, kernel, element_size)[0]


def candidates(target: Target, kernel: str, element_size: int) -> list[Tile]:
    is_instinct = target.is_amd and target.wave_size == 64
    sizes = (_INSTINCT if is_instinct else _RADEON if target.is_amd else _NVIDIA)[kernel]
    # Short tiles share too little for their order to matter.
    xcds = 1 if kernel == SHORT else target.xcds
    if element_size == 4:
        # Half as many terms fill the same memory, and the registers hold fewer results.
        tiles = [
            Tile(min(m, 128), min(n, 128), k // 2, 8 if m >= 128 else warps, stages, xcds)
            for m, n, k, warps, stages in sizes
        ]
    elif is_instinct:
        # AITER's and vLLM's tuned configs have these. Triton warns of kpack from gfx950 on.
        tiles = [Tile(*size, xcds, 16, 2 if target.architecture == "gfx942" else 0) for size in sizes]
        changes = {"matrix_instr_nonkdim": 0, "kpack": 0}, {"waves_per_eu": 2}, {"xcds": 1}
        tiles += [tiles[0]._replace(**change) for change in changes]
    else:
        is_hopper_tall = target.architecture == "sm90" and kernel == TALL
        tiles = [Tile(*size) for size in [_HOPPER_TALL] * is_hopper_tall + sizes]
    return list(dict.fromkeys(tiles))

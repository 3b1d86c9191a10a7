"""The tiles of our attention kernels: for each the default, and then those that ``tune`` also tries.

A program owns ``m`` rows and takes ``n`` columns in each step. It multiplies ``k`` channels at a time, and
holds its rows throughout if those are all. It sums ``width`` channels of its result. Where the values'
gradient has no tile of its own, the kernel of the keys' gradient computes both.
"""

from __future__ import annotations

import functools

from rocm_accel.libraries.tile import Tile, Tiles
from rocm_accel.libraries.triton_runtime import Target
from rocm_accel.ops.attention import KERNELS, TILED_HEADS
from rocm_accel.ops.attention.backends import triton_amd_tiles

FORWARD, DECODE, QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT = KERNELS

#: These were timed on an H100 or H200. Each entry is m, n, k, warps, stages and width.
_HOPPER = {
    64: {
        FORWARD: [(64, 64, 64, 4, 3, 0), (128, 64, 64, 4, 3, 0), (64, 32, 64, 4, 3, 0)],
        DECODE: [(16, 128, 64, 4, 2, 0), (16, 64, 64, 4, 3, 0)],
        QUERY_GRADIENT: [(64, 32, 64, 4, 3, 0), (128, 64, 64, 4, 3, 0)],
        KEY_GRADIENT: [(64, 64, 64, 4, 3, 0), (64, 128, 64, 4, 2, 0)],
    },
    128: {
        FORWARD: [(64, 64, 128, 4, 3, 0), (128, 64, 128, 8, 3, 0)],
        DECODE: [(16, 128, 128, 4, 2, 0), (16, 32, 128, 4, 2, 0)],
        QUERY_GRADIENT: [(64, 64, 128, 4, 2, 0), (128, 64, 128, 8, 3, 0)],
        KEY_GRADIENT: [(64, 32, 128, 4, 3, 0), (128, 32, 128, 8, 4, 0), (128, 64, 128, 8, 3, 0)],
    },
    256: {
        FORWARD: [(128, 32, 256, 8, 3, 0), (128, 64, 256, 8, 2, 0)],
        DECODE: [(16, 64, 256, 4, 2, 0), (16, 32, 256, 4, 3, 0)],
        QUERY_GRADIENT: [(128, 32, 256, 8, 3, 0)],
        KEY_GRADIENT: [(128, 32, 256, 8, 3, 0)],
        VALUE_GRADIENT: [(128, 32, 256, 8, 3, 0), (128, 64, 256, 8, 2, 0)],
    },
    512: {
        FORWARD: [(128, 32, 512, 8, 2, 256), (128, 128, 64, 8, 3, 256)],
        DECODE: [(16, 32, 512, 4, 2, 0)],
        QUERY_GRADIENT: [(64, 128, 64, 8, 4, 0), (128, 64, 64, 8, 4, 256)],
        KEY_GRADIENT: [(64, 128, 64, 8, 4, 0), (128, 64, 64, 8, 4, 256)],
        VALUE_GRADIENT: [(128, 32, 512, 8, 2, 256)],
    },
}


def planned_name(kernel: str, widest_head: int) -> str:
    return f"{kernel} {_tiled_head(widest_head)}"


@functools.cache
def chosen(planned: Tiles, target: Target, widest_head: int) -> dict[str, Tile]:
    defaults = {kernel: tiles[0] for kernel, tiles in candidates(target, widest_head).items()}
    names = {planned_name(kernel, widest_head): kernel for kernel in KERNELS}
    tiles = defaults | {names[name]: tile for name, tile in planned if name in names}
    # A plan may have been edited, and vetting is unlikely to catch the race that more stages can bring.
    safe = {"stages": triton_amd_tiles.STAGES} if target.is_amd else {}
    return {kernel: tile._replace(**safe) for kernel, tile in tiles.items()}


def candidates(target: Target, widest_head: int) -> dict[str, list[Tile]]:
    head = _tiled_head(widest_head)
    if target.architecture == "sm90":
        return {kernel: [Tile(*x[:5], width=x[5]) for x in sizes] for kernel, sizes in _HOPPER[head].items()}
    choices = triton_amd_tiles.candidates(target, head)
    if target.is_amd:
        return choices
    # NVIDIA's other GPUs get tiles that fit any shared memory, without the options of AMD's compiler.
    return {kernel: [Tile(*x[:5], width=x.width) for x in tiles] for kernel, tiles in choices.items()}


def _tiled_head(widest_head: int) -> int:
    return next(size for size in TILED_HEADS if size >= widest_head)

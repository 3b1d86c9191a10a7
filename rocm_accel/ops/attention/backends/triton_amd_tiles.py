"""The tiles of our attention kernels on AMD's GPUs. ``triton_tiles`` explains their fields.

None was timed. They were chosen from the machine code, for few instructions per score and, where the
accumulators allow it, two waves on each SIMD. Each fits 64 KiB of shared memory and spills no register, many
of them narrowly. So check any change here or to a kernel with ``scripts/cross_compile.py --all-tiles``.
"""

from __future__ import annotations

from rocm_accel.libraries.tile import Tile
from rocm_accel.libraries.triton_runtime import Target
from rocm_accel.ops.attention import KERNELS

FORWARD, DECODE, QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT = KERNELS
_Table = dict[int, dict[str, list[Tile]]]
#: With two, Triton 3.7 can move a loop's last reads of shared memory past their barrier, where they race with
#: the next loop's first writes. Neither a spill check nor a short trial on a GPU is likely to show that.
STAGES = 1


def _cdna(m: int, n: int, k: int, warps: int, *, mfma: int = 16, waves: int = 0, width: int = 0) -> Tile:
    """``mfma`` is the side of a matrix instruction. ``kpack`` lets the small one read 128 bits at a time."""
    kpack = 2 if mfma == 16 else 0
    return Tile(
        m, n, k, warps, STAGES, matrix_instr_nonkdim=mfma, kpack=kpack, waves_per_eu=waves, width=width
    )


def _rdna(m: int, n: int, k: int, warps: int, *, width: int = 0) -> Tile:
    return Tile(m, n, k, warps, STAGES, width=width)


# A thread must load 16 elements of each step's tile, or gfx942 transposes them two bytes at a time. AITER's
# 128 x 64 on four warps would spill. In decoding, every warp repeats the scores, so there are few warps.
_GFX942 = {
    64: {
        FORWARD: [_cdna(64, 32, 64, 2, mfma=32, waves=2), _cdna(64, 64, 64, 4, waves=3)],
        DECODE: [_cdna(16, 32, 64, 2), _cdna(16, 32, 64, 1, waves=3)],
        QUERY_GRADIENT: [_cdna(64, 64, 64, 4), _cdna(32, 32, 64, 2)],
        KEY_GRADIENT: [_cdna(32, 32, 64, 2), _cdna(64, 32, 64, 2)],
    },
    128: {
        FORWARD: [_cdna(128, 64, 128, 8)],
        DECODE: [_cdna(16, 32, 128, 2), _cdna(16, 32, 128, 1)],
        QUERY_GRADIENT: [_cdna(64, 32, 128, 4), _cdna(64, 64, 128, 4)],
        KEY_GRADIENT: [_cdna(64, 32, 128, 4), _cdna(32, 16, 128, 2)],
    },
    256: {
        FORWARD: [_cdna(64, 32, 256, 4), _cdna(64, 16, 256, 4, waves=2)],
        DECODE: [_cdna(16, 32, 256, 4), _cdna(16, 32, 256, 2)],
        QUERY_GRADIENT: [_cdna(64, 16, 256, 4, waves=2), _cdna(64, 32, 256, 4)],
        KEY_GRADIENT: [_cdna(64, 16, 256, 4), _cdna(32, 16, 256, 2)],
    },
    512: {
        FORWARD: [_cdna(64, 16, 512, 4), _cdna(64, 32, 512, 4, width=256)],
        DECODE: [_cdna(16, 16, 512, 4), _cdna(16, 16, 512, 4, waves=2, width=256)],
        QUERY_GRADIENT: [_cdna(64, 32, 32, 4), _cdna(64, 32, 32, 4, width=256)],
        KEY_GRADIENT: [_cdna(64, 16, 512, 4, width=256), _cdna(64, 32, 32, 4)],
        VALUE_GRADIENT: [_cdna(64, 32, 128, 4), _cdna(64, 32, 512, 4, width=256)],
    },
}
#: This GPU transposes as it reads shared memory, so eight warps can share a short step.
_GFX950 = {
    64: {FORWARD: [_cdna(128, 64, 64, 8), _cdna(64, 64, 64, 4, waves=2)]},
    128: {
        FORWARD: [_cdna(128, 64, 128, 8), _cdna(64, 32, 128, 4)],
        QUERY_GRADIENT: [_cdna(128, 32, 128, 8), _cdna(64, 32, 128, 4)],
        KEY_GRADIENT: [_cdna(128, 32, 128, 8), _cdna(64, 32, 128, 4, waves=2)],
    },
    256: {
        FORWARD: [_cdna(128, 32, 256, 8), _cdna(64, 32, 256, 4, waves=2)],
        QUERY_GRADIENT: [_cdna(128, 32, 256, 8), _cdna(64, 16, 256, 4, waves=2)],
        KEY_GRADIENT: [_cdna(64, 32, 256, 4), _cdna(64, 16, 256, 4)],
    },
    512: {
        DECODE: [_cdna(16, 16, 512, 4), _cdna(16, 32, 512, 8)],
        QUERY_GRADIENT: [_cdna(64, 32, 64, 4, width=256), _cdna(64, 32, 32, 4, width=256)],
        KEY_GRADIENT: [_cdna(64, 16, 512, 4), _cdna(64, 32, 32, 4, width=256)],
        VALUE_GRADIENT: [_cdna(64, 32, 512, 4, width=256)],
    },
}
#: These replace the tiles that would spill there.
_GFX90A = {
    64: {FORWARD: [_cdna(128, 32, 64, 8), _cdna(64, 32, 64, 4)]},
    128: {
        FORWARD: [_cdna(128, 32, 128, 8), _cdna(64, 32, 128, 4)],
        QUERY_GRADIENT: [_cdna(64, 32, 128, 4), _cdna(64, 16, 128, 4)],
        KEY_GRADIENT: [_cdna(64, 32, 128, 4), _cdna(64, 16, 128, 4)],
    },
    256: {
        DECODE: [_cdna(16, 32, 256, 4), _cdna(16, 16, 256, 4)],
        KEY_GRADIENT: [_cdna(32, 16, 256, 2), _cdna(64, 16, 256, 4)],
    },
    512: {KEY_GRADIENT: [_cdna(64, 16, 256, 4), _cdna(64, 32, 128, 4, width=256)]},
}

# A wave has a quarter of an Instinct's registers, so it cannot hold wide heads. With a short k and few rows,
# the warps divide a result's channels among them, whereas a width would compute the scores again.
_GFX1100 = {
    64: {
        FORWARD: [_rdna(128, 32, 64, 8), _rdna(64, 32, 64, 4)],
        DECODE: [_rdna(16, 64, 32, 4), _rdna(16, 32, 64, 2)],
        QUERY_GRADIENT: [_rdna(128, 16, 64, 8), _rdna(128, 32, 32, 8)],
        KEY_GRADIENT: [_rdna(128, 16, 32, 8), _rdna(64, 16, 32, 4)],
    },
    128: {
        FORWARD: [_rdna(128, 16, 128, 8), _rdna(64, 16, 128, 4)],
        DECODE: [_rdna(16, 64, 64, 4), _rdna(16, 64, 32, 4)],
        QUERY_GRADIENT: [_rdna(128, 16, 64, 8), _rdna(128, 16, 32, 8)],
        KEY_GRADIENT: [_rdna(128, 16, 32, 8)],
        VALUE_GRADIENT: [_rdna(128, 16, 32, 8)],
    },
    256: {
        FORWARD: [_rdna(64, 32, 32, 8), _rdna(32, 64, 64, 8)],
        DECODE: [_rdna(16, 64, 64, 4), _rdna(16, 32, 64, 4)],
        QUERY_GRADIENT: [_rdna(64, 32, 32, 8), _rdna(32, 32, 32, 4)],
        KEY_GRADIENT: [_rdna(32, 32, 64, 8), _rdna(32, 32, 32, 4)],
        VALUE_GRADIENT: [_rdna(32, 64, 64, 8), _rdna(128, 32, 32, 8, width=128)],
    },
    512: {
        FORWARD: [_rdna(64, 16, 32, 16), _rdna(32, 32, 32, 16)],
        DECODE: [_rdna(16, 32, 64, 8), _rdna(16, 16, 128, 8)],
        QUERY_GRADIENT: [_rdna(32, 32, 32, 8), _rdna(64, 16, 32, 16)],
        KEY_GRADIENT: [_rdna(32, 32, 32, 8), _rdna(64, 16, 32, 16)],
        VALUE_GRADIENT: [_rdna(64, 32, 32, 16), _rdna(32, 32, 32, 8)],
    },
}
#: Here a matrix instruction's operands take half the registers. An empty list removes a kernel.
_GFX1201 = {
    64: {
        QUERY_GRADIENT: [_rdna(128, 32, 64, 8), _rdna(128, 16, 64, 8)],
        KEY_GRADIENT: [_rdna(128, 16, 64, 8), _rdna(128, 16, 32, 8)],
    },
    128: {
        FORWARD: [_rdna(128, 32, 128, 8), _rdna(128, 16, 128, 8)],
        QUERY_GRADIENT: [_rdna(128, 16, 128, 8), _rdna(64, 16, 128, 4)],
        KEY_GRADIENT: [_rdna(64, 32, 32, 8), _rdna(32, 64, 32, 8)],
        VALUE_GRADIENT: [],
    },
    256: {
        DECODE: [_rdna(16, 32, 64, 4), _rdna(16, 16, 64, 4)],
        QUERY_GRADIENT: [_rdna(64, 64, 32, 8), _rdna(64, 32, 32, 8)],
        KEY_GRADIENT: [_rdna(64, 32, 32, 8), _rdna(32, 64, 32, 4)],
    },
    512: {
        FORWARD: [_rdna(64, 32, 32, 16), _rdna(32, 32, 32, 8)],
        DECODE: [_rdna(16, 32, 128, 8), _rdna(16, 16, 128, 8)],
        QUERY_GRADIENT: [_rdna(64, 32, 32, 16), _rdna(32, 32, 32, 8)],
        KEY_GRADIENT: [_rdna(64, 32, 32, 16), _rdna(32, 32, 32, 8)],
    },
}

#: The first prefix that fits a GPU's name gives its table, and the entries that replace some of that.
#: NVIDIA's GPUs get the last, whose waves and registers are most like theirs.
_FAMILIES: dict[str, tuple[_Table, _Table]] = {
    "gfx94": (_GFX942, {}),
    "gfx95": (_GFX942, _GFX950),
    "gfx9": (_GFX942, _GFX90A),
    "gfx10": (_GFX1100, {}),
    "gfx11": (_GFX1100, {}),
    "": (_GFX1100, _GFX1201),
}


def candidates(target: Target, head: int) -> dict[str, list[Tile]]:
    """Gives each kernel's tiles for heads of up to this size, with the default first."""
    table, changes = next(x for prefix, x in _FAMILIES.items() if target.architecture.startswith(prefix))
    choices = {kernel: tiles for kernel, tiles in (table[head] | changes.get(head, {})).items() if tiles}
    if target.architecture.startswith("gfx95"):
        # Triton warns of kpack from gfx950 on.
        return {kernel: [tile._replace(kpack=0) for tile in tiles] for kernel, tiles in choices.items()}
    return choices

"""AMD's tiles, and their order of programs, on whatever device there is."""

import pytest
import torch
import triton
import triton.language as tl

from rocm_accel import registry
from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.tile import Tile
from rocm_accel.libraries.triton_runtime import Target
from rocm_accel.ops.experts import TILED_KERNELS
from rocm_accel.ops.experts.backends import triton_tiles
from rocm_accel.ops.experts.backends.triton_products import program_id
from rocm_accel.ops.experts.backends.triton_tiles import HEIGHTS, WEIGHT_GRADIENT
from rocm_accel.ops.experts.cases import ExpertsCase, trial
from rocm_accel.routing import samples

MI300X, RADEON = Target("gfx942", 64, 304), Target("gfx1100", 32, 48)
# Only AMD's compiler takes its options, and they do not change what the source computes.
AMD_TILES = dict.fromkeys(
    (kernel, Tile(*tile[:6]), dtype)
    for target in (MI300X, RADEON)
    for kernel in TILED_KERNELS
    for dtype, count in ((torch.float16, None), (torch.float32, 1))
    for tile in triton_tiles.candidates(target, kernel, dtype.itemsize)[:count]
)


@pytest.fixture
def bound(monkeypatch, fresh_backends):
    """The tile of each product that has been compiled."""
    tiles, bind = [], triton_runtime.bind

    def record(kernel, programs, warps, example, arguments, **options):
        if "BLOCK_M" in arguments:
            sizes = [arguments[f"BLOCK_{side}"] for side in "MNK"]
            tiles.append(Tile(*sizes, warps, arguments["STAGES"], arguments["XCDS"], **options))
        return bind(kernel, programs, warps, example, arguments, **options)

    monkeypatch.setattr(triton_runtime, "bind", record)
    return tiles


@pytest.mark.parametrize(("kernel", "tile", "dtype"), AMD_TILES, ids=str)
def test_each_tile_is_right(device, bound, nan_filled_memory, kernel, tile, dtype):
    experts, width, intermediate = (24, 576, 320) if device.type == "cuda" else (4, 272, 16)
    case = ExpertsCase(experts, 2, width, intermediate, up_bias=True, skips=True)
    rows = 40 if kernel == WEIGHT_GRADIENT else HEIGHTS[kernel]
    sample = case.sample(samples.Inputs(device, dtype, seed=0), rows * experts // 2)
    samples.check(
        sample, registry.backend("experts", "triton", ((kernel, tile),)), samples.exact_results(sample)
    )
    assert bound.count(tile) >= (2 if kernel == WEIGHT_GRADIENT else 4)


@pytest.mark.parametrize("top_k", [1, 3, 8])
def test_vetting_reaches_each_height(device, top_k):
    inputs = samples.Inputs(device, torch.float16)
    kind = ExpertsCase(64, top_k).call(inputs, 4).kind()
    backend = registry.backend("experts", "triton")
    calls = [sample.calls[0] for sample in trial(backend, kind, inputs)]
    assert {name for x in calls for name in backend.tile_choices(x.kind(), x.size())} == set(TILED_KERNELS)


@triton.jit
def _write_ids(out, XCDS: tl.constexpr):
    tl.store(out + tl.program_id(0), program_id(XCDS))


@pytest.mark.parametrize(("xcds", "programs"), [(1, 9), (8, 7), (8, 16), (8, 256), (8, 300), (6, 401)])
def test_each_die_gets_runs_of_neighbours_and_no_program_is_lost(device, xcds, programs):
    out = torch.empty(programs, dtype=torch.int32, device=device)
    _write_ids[(programs,)](out, xcds)
    assert sorted(out.tolist()) == list(range(programs))
    run = min(programs // xcds, 32)
    for die in range(xcds):
        assert out[die::xcds][:run].tolist() == list(range(die * run, (die + 1) * run))


@pytest.mark.parametrize(
    ("target", "xcds", "options"),
    [
        (MI300X, 8, {"matrix_instr_nonkdim": 16, "kpack": 2}),
        (Target("gfx942", 64, 228), 6, {"matrix_instr_nonkdim": 16, "kpack": 2}),
        (Target("gfx950", 64, 256), 8, {"matrix_instr_nonkdim": 16}),
        (Target("gfx90a", 64, 110), 1, {"matrix_instr_nonkdim": 16}),
        (RADEON, 1, {}),
        (Target("sm90", 32, 132), 1, {}),
    ],
)
def test_each_gpu_s_defaults(target, xcds, options):
    tile = triton_tiles.chosen((), target, triton_tiles.TALL, 2)
    assert (tile.xcds, tile.compiler_options()) == (xcds, options)
    for kernel, height in HEIGHTS.items():
        assert {triton_tiles.chosen((), target, kernel, size).m for size in (2, 4)} == {height}

"""From tensors to launches of our kernels, each of which ``triton_runtime.launch`` works out once."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rocm_accel.libraries.row_layout import block_count
from rocm_accel.libraries.tile import Tile, Tiles
from rocm_accel.libraries.triton_runtime import Launch, Target
from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.backends import triton_tiles

#: The tile of the kernels around the products, which gives each thread 16 bytes. Widths such as 768 and 2880
#: would leave much of a wider tile idle.
_ROWS, _CHANNELS, _THREADS = 8, 256, 256


def sort(
    target: Target, index: Tensor, order: Tensor, bounds: Tensor, tiles: Tensor, planned: Tiles
) -> Launch:
    slots, experts = index.numel(), len(bounds) - 1
    rows = triton_tiles.height(planned, slots, experts)
    is_short = triton_tiles.product_kernel(slots, experts) == triton_tiles.SHORT
    block, threads = (256, 128) if is_short else (4096, 512)
    arguments = {"slots": slots, "experts": experts, "TILE_ROWS": rows, "BLOCK": block}
    return Launch("triton_products:sort_kernel", experts + 1, threads // target.wave_size, arguments)


def matmul(
    target: Target,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    order: Tensor,
    tiles: Tensor,
    strides: tuple[int, ...],
    gather: bool,
    planned: Tiles,
) -> Launch:
    (experts, n, k), slots = weight.shape, order.numel()
    tile = triton_tiles.chosen(planned, target, triton_tiles.product_kernel(slots, experts), x.element_size())
    # These are enough for any routing, so that no count has to be read from the device.
    row_tiles = min(slots // tile.m + experts + 1, slots)
    arguments = {
        **dict(zip(("expert_stride", "n_stride", "k_stride"), strides, strict=True)),
        **{"experts": experts, "N": n, "K": k},
        **{"TOP_K": order.shape[1], "GATHER": gather, "WHOLE_K": k % tile.k == 0},
    }
    return _tiled("matmul_kernel", row_tiles * block_count(n, tile.n), tile, arguments)


def weight_gradient(
    target: Target, left: Tensor, right: Tensor, out: Tensor, bounds: Tensor, planned: Tiles
) -> Launch:
    experts, m, n = out.shape
    tile = triton_tiles.chosen(planned, target, triton_tiles.WEIGHT_GRADIENT, left.element_size())
    programs = experts * block_count(m, tile.m) * block_count(n, tile.n)
    return _tiled("weight_gradient_kernel", programs, tile, {"M": m, "N": n})


def activate(target: Target, projected: Tensor, hidden: Tensor, activation: Activation) -> Launch:
    slots, width = hidden.shape
    arguments = _activation_arguments(slots, width, activation)
    programs = block_count(slots, _ROWS) * block_count(width, _CHANNELS)
    return Launch("triton_rows:activation_kernel", programs, _THREADS // target.wave_size, arguments)


def activate_backward(target: Target, projected: Tensor, grad_hidden: Tensor, *others: Any) -> Launch:
    (slots, width), activation = grad_hidden.shape, others[-1]
    arguments = _activation_arguments(slots, width, activation)
    programs = block_count(slots, _ROWS)
    return Launch("triton_rows:activation_backward_kernel", programs, _THREADS // target.wave_size, arguments)


def gather(target: Target, tokens: Tensor, order: Tensor, out: Tensor) -> Launch:
    slots, width = out.shape
    arguments = {"slots": slots, "width": width, "TOP_K": order.shape[1], "ROWS": _ROWS, "BLOCK": _CHANNELS}
    programs = block_count(slots, _ROWS) * block_count(width, _CHANNELS)
    return Launch("triton_rows:gather_kernel", programs, _THREADS // target.wave_size, arguments)


def combine(target: Target, rows: Tensor, routing_weights: Tensor | None, out: Tensor, top_k: int) -> Launch:
    tokens, width = out.shape
    arguments = {"tokens": tokens, "width": width, "TOP_K": top_k, "ROWS": _ROWS, "BLOCK": _CHANNELS}
    programs = block_count(tokens, _ROWS) * block_count(width, _CHANNELS)
    return Launch("triton_rows:combine_kernel", programs, _THREADS // target.wave_size, arguments)


def bias_gradient(
    target: Target, grad: Tensor, routing_weights: Tensor | None, out: Tensor, order: Tensor, bounds: Tensor
) -> Launch:
    # Experts can be few, so narrow blocks are what gives every compute unit a program.
    (experts, width), block = out.shape, 64
    arguments = {"width": width, "ROWS": block, "BLOCK": block}
    programs = experts * block_count(width, block)
    return Launch("triton_rows:bias_gradient_kernel", programs, _THREADS // target.wave_size, arguments)


def _tiled(kernel: str, programs: int, tile: Tile, arguments: dict[str, Any]) -> Launch:
    sizes = {
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "STAGES": tile.stages,
        "XCDS": tile.xcds,
    }
    return Launch(
        f"triton_products:{kernel}", programs, tile.warps, arguments | sizes, tile.compiler_options()
    )


def _activation_arguments(slots: int, width: int, activation: Activation) -> dict[str, Any]:
    constants = {name.upper(): value for name, value in activation._asdict().items()}
    return {"slots": slots, "width": width, "ROWS": _ROWS, "BLOCK": _CHANNELS, **constants}

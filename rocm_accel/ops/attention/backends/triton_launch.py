"""From tensors to launches of our attention kernels, each of which ``triton_runtime.launch`` works out once.

Queries, keys, values and their gradients are [batch, tokens, heads, channels], or lack the batch axis.
"""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from torch import Tensor

from rocm_accel.libraries.row_layout import block_count, power_of_two
from rocm_accel.libraries.tile import Tile
from rocm_accel.libraries.triton_runtime import Launch, Target, launch
from rocm_accel.ops.attention.call import Window
from rocm_accel.system import devices

_VECTOR = 8
_LEAST_BLOCK = 16
_MOST_SPLITS = 64
#: A shorter share of the keys would not repay the launch that merges the shares, unless that is replayed.
_LEAST_SHARE = 256
#: A cap beyond this, or below its inverse, gives the same results, and would overflow fp32.
_EXTREME_CAP = 1e20
#: Times this, every capped score rounds to zero, and minus infinity stays what it is.
_FLATTENING = 1e-30
#: Sequences fill one axis of tokens, or may leave gaps on it, or each begin a row of the batch.
Form = Literal["dense", "spaced", "rows"]


class Scoring(NamedTuple):
    """How a call turns products into scores, and which of them it hides where it has no ranges."""

    scale: float
    softcap: float
    window: Window
    is_flat: bool


def splits_of(target: Target, tile: Tile, query: Tensor, key: Tensor) -> int:
    """Shares the keys out until every compute unit has about four programs."""
    programs = _query_blocks(tile, query, key)
    least_share = tile.n if devices.replay.is_prepared else _LEAST_SHARE
    return max(min(4 * target.compute_units // programs, key.shape[-3] // least_share, _MOST_SPLITS), 1)


def forward(target: Target, query: Tensor, key: Tensor, value: Tensor, ranges: Any, *others: Any) -> Launch:
    """``splits`` is zero where the tile is not the one for few queries."""
    *_, tile, scoring, has_sinks, splits, _ = others
    width, parts = _share(tile, value.shape[-1])
    arguments = {
        **_shared(target, tile, scoring, ranges, query=query, key=key, value=value),
        **{"has_sinks": int(has_sinks), "splits": max(splits, 1), "SPLITS": splits > 0},
        **{"WIDTH": width, "PARTS": parts},
    }
    programs = _query_blocks(tile, query, key) * parts * max(splits, 1)
    return _tiled("triton_forward:forward_kernel", programs, tile, arguments)


def merge(target: Target, partial: Tensor, out: Tensor, lse: Tensor, splits: int) -> Launch:
    *_, queries, heads, size = out.shape
    arguments = {"queries": queries, "heads": heads, "splits": splits, "MOST_SPLITS": _MOST_SPLITS}
    arguments |= {"VALUE_SIZE": size, "BLOCK": min(power_of_two(size), 128)}
    return Launch("triton_forward:merge_kernel", lse.numel(), 4, arguments)


def query_gradient(
    target: Target, query: Tensor, key: Tensor, value: Tensor, ranges: Any, grad: Tensor, *others: Any
) -> Launch:
    out, *_, tile, scoring, _ = others
    width, parts = _share(tile, key.shape[-1])
    arguments = _shared(target, tile, scoring, ranges, query=query, key=key, value=value, grad=grad, out=out)
    arguments |= {"WIDTH": width, "PARTS": parts}
    programs = _query_blocks(tile, query, key) * parts
    return _tiled("triton_backward:query_gradient_kernel", programs, tile, arguments)


def key_gradient(
    target: Target, query: Tensor, key: Tensor, value: Tensor, ranges: Any, grad: Tensor, *others: Any
) -> Launch:
    """It leaves out a gradient that is None."""
    *_, grad_key, grad_value, tile, scoring, _ = others
    shares = [(0, 1) if x is None else _share(tile, x.shape[-1]) for x in (grad_key, grad_value)]
    (key_width, value_width), parts = (width for width, _ in shares), max(parts for _, parts in shares)
    arguments = _shared(target, tile, scoring, ranges, query=query, key=key, value=value, grad=grad)
    arguments |= {"KEY_WIDTH": key_width, "VALUE_WIDTH": value_width, "PARTS": parts}
    programs = key.shape[:-3].numel() * key.shape[-2] * block_count(key.shape[-3], tile.m) * parts
    return _tiled("triton_backward:key_gradient_kernel", programs, tile, arguments)


def ranges_of(
    bounds: tuple[Tensor, ...], queries: int, keys: int, window: Window, top_left: bool, form: Form
) -> Tensor:
    """Gives the table of ranges. The first two int32 bounds hold the lengths, and the others the starts."""
    table = bounds[0].new_empty(len(bounds[0]) - 1 if form == "rows" else 1, 4, queries + keys)
    launch(sequences, (table, *bounds), queries, window, top_left, form)
    return table


def sequences(target: Target, ranges: Tensor, query_bounds: Tensor, *others: Any) -> Launch:
    *_, queries, window, top_left, form = others
    (rows, _, length), count, block = ranges.shape, len(query_bounds) - 1, 1024
    left, right = (length if bound is None else min(bound, length) for bound in window)
    arguments = {
        **{"sequences": count, "levels": count.bit_length(), "queries": queries, "keys": length - queries},
        **{"left": left, "right": right, "top_left": int(top_left), "FORM": form, "BLOCK": block},
    }
    return Launch("triton_sequences:sequences_kernel", rows * block_count(length, block), 4, arguments)


def _shared(target: Target, tile: Tile, scoring: Scoring, ranges: Any, **tensors: Tensor) -> dict[str, Any]:
    query, key, value = tensors["query"], tensors["key"], tensors["value"]
    (queries, heads, key_size), (keys, key_heads, value_size) = query.shape[-3:], value.shape[-3:]
    strides = {
        f"{name}_{axis}": x.stride(at) if x.ndim >= -at and x.shape[at] > 1 else 0
        for name, x in tensors.items()
        for at, axis in ((-4, "batch"), (-3, "token"), (-2, "head"))
    }
    align = math.gcd(_VECTOR, key_size, value_size, *strides.values())
    scale, softcap, (left, right), is_flat = scoring
    softcap = softcap and min(max(softcap, 1 / _EXTREME_CAP), _EXTREME_CAP)
    return {
        **{name: stride // align for name, stride in strides.items()},
        "ranges_batch": 0 if ranges is None or len(ranges) == 1 else ranges.shape[1:].numel(),
        **{"batches": key.shape[:-3].numel(), "queries": queries, "keys": keys},
        **{"key_heads": key_heads, "group": heads // key_heads},
        "earliest": -queries if left is None else min(max(keys - queries - left, -queries), keys),
        "latest": keys if right is None else min(max(keys - queries + right + 1, -queries), keys),
        **{"scale": scale, "inner_scale": scale / (softcap or 1.0)},
        "outer_scale": _FLATTENING if is_flat else (softcap or scale) * math.log2(math.e),
        **{"KEY_SIZE": key_size, "VALUE_SIZE": value_size, "ALIGN": align},
        **{"RANGED": ranges is not None, "CAPPED": softcap > 0, "RELOADS": target.is_amd},
        **{"M": tile.m, "N": tile.n},
        **{"KEY_K": _block(key_size, tile.k), "VALUE_K": _block(value_size, tile.k)},
    }


def _tiled(kernel: str, programs: int, tile: Tile, arguments: dict[str, Any]) -> Launch:
    return Launch(
        kernel, programs, tile.warps, arguments, {"num_stages": tile.stages, **tile.compiler_options()}
    )


def _share(tile: Tile, size: int) -> tuple[int, int]:
    """Gives how many of a result's channels a program sums, and how many programs that takes."""
    width = _block(size, tile.width or power_of_two(size))
    return width, block_count(size, width)


def _block(size: int, most: int) -> int:
    return max(min(power_of_two(size), most), _LEAST_BLOCK)


def _query_blocks(tile: Tile, query: Tensor, key: Tensor) -> int:
    rows = query.shape[-3] * (query.shape[-2] // key.shape[-2])
    return key.shape[:-3].numel() * key.shape[-2] * block_count(rows, tile.m)

"""Our own flash attention as a back end."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.offsets import MAX_OFFSET
from rocm_accel.libraries.tile import Tile
from rocm_accel.libraries.triton_runtime import launch
from rocm_accel.ops.attention import OP
from rocm_accel.ops.attention.backends import triton_launch, triton_tiles
from rocm_accel.ops.attention.backends.base import ALREADY_FUSED, AttentionBackend
from rocm_accel.ops.attention.backends.triton_launch import Scoring
from rocm_accel.ops.attention.backends.triton_tiles import (
    DECODE,
    FORWARD,
    KEY_GRADIENT,
    QUERY_GRADIENT,
    VALUE_GRADIENT,
)
from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.ops.attention.launches import Attend
from rocm_accel.ops.shared.precision import HALVES
from rocm_accel.reporting.reasons import Reason, opt_in, unsupported
from rocm_accel.routing.backend import Limits
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices

#: Up to this many rows of a sequence and key head, reading the keys is all the work.
_FEW_ROWS = 64
#: NVIDIA's flash kernels stop here, and SDPA gives wider heads to a slow one.
_WIDEST_ON_NVIDIA = 256
#: Rows, and the threads of a launch, are counted in 32 bits. Addresses are not.
_MAX_ROWS = 2**26
#: Only the tokens of one step are addressed in 32 bits, and a plan's step has at most 1024.
_MAX_TOKEN_STRIDE = MAX_OFFSET // 1024
#: This is long enough for a pipeline of unmasked steps, and for keys that are shared out over programs.
_TRIAL_LENGTH = 650


class TritonAttention(AttentionBackend):
    limits = Limits(HALVES, OP.select("heads over 512", "bias", "dropout"))
    takes_uncut = takes_sinks = True

    def __init__(self) -> None:
        # The interpreter has no compiler to distrust, and would take minutes.
        self.long_trial_lengths = () if triton_runtime.is_interpreted() else (_TRIAL_LENGTH,)

    def refusals(self, kind: AttentionKind, baseline: Baseline) -> list[Reason]:
        if reasons := triton_runtime.refusals(kind.device, (kind.dtype,)) or self.limits.broken_by(kind):
            return reasons
        if (platform := devices.platform(kind.device)) == "cpu":
            return [opt_in("Triton's interpreter is slower than PyTorch")]
        is_host_slow = platform == "cuda" and kind.widest_head > _WIDEST_ON_NVIDIA
        return [ALREADY_FUSED] if baseline is Baseline.FUSED and not is_host_slow else []

    def why_last(self, kind: AttentionKind) -> Reason | None:
        return None

    def check_call(self, call: AttentionCall) -> Reason | None:
        rows = max(call.query.shape[:-1].numel(), call.key.shape[:-1].numel())
        return unsupported("over 2^26 pairs of a token and a head") if rows > _MAX_ROWS else None

    def tile_choices(self, kind: AttentionKind, size: int) -> dict[str, list[Tile]]:
        choices = triton_tiles.candidates(triton_runtime.target(kind.device), kind.widest_head)
        return {
            triton_tiles.planned_name(kernel, kind.widest_head): tiles
            for kernel, tiles in choices.items()
            if (kernel == DECODE) == (kind.pattern.lengths == "single")
        }

    def forward(self, call: AttentionCall) -> AttentionResult:
        return self.launcher(call)(call)

    def launcher(self, call: AttentionCall) -> Attend:
        (*batch, queries, heads, _), (keys, key_heads, channels) = call.query.shape, call.value.shape[-3:]
        # Square calls keep to one kernel, so that training compiles no other.
        is_few = queries * heads <= _FEW_ROWS * key_heads * call.sequences() and queries != keys
        kernel = DECODE if is_few or queries == 1 else FORWARD
        tile, splits = self._tiles(call)[kernel], 0
        if kernel == DECODE:
            target = triton_runtime.target(call.query.device)
            splits = triton_launch.splits_of(target, tile, call.query, call.key)
        shapes = (*batch, queries, heads, channels), (*batch, heads, queries)
        return functools.partial(_forward, tile, _scoring(call), splits, *shapes)

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        tiles, scoring = self._tiles(call), _scoring(call)
        query, key, value, grad, out = read = [*map(_readable, (*call[:3], grad_out, result.out))]
        strides, inputs = tuple([x.stride() for x in read]), (query, key, value, _ranges(call), grad)
        lse = result.lse.contiguous()
        alignment, grad_query = torch.empty_like(lse), query.new_empty(query.shape)
        pointers = *inputs, out, lse, alignment, grad_query
        launch(triton_launch.query_gradient, pointers, tiles[QUERY_GRADIENT], scoring, strides)
        grad_key, grad_value = key.new_empty(key.shape), value.new_empty(value.shape)
        key_tile = tiles[KEY_GRADIENT]
        shares: list[tuple[Tile, Tensor | None, Tensor | None]] = [(key_tile, grad_key, grad_value)]
        if VALUE_GRADIENT in tiles or key_tile.width:
            shares = [(key_tile, grad_key, None), (tiles.get(VALUE_GRADIENT, key_tile), None, grad_value)]
        for tile, *gradients in shares:
            launch(triton_launch.key_gradient, (*inputs, lse, alignment, *gradients), tile, scoring, strides)
        return AttentionGradients(grad_query, grad_key, grad_value, alignment=alignment)

    def _tiles(self, call: AttentionCall) -> dict[str, Tile]:
        widest_head = max(call.key.shape[-1], call.value.shape[-1])
        return triton_tiles.chosen(self.tiles, triton_runtime.target(call.query.device), widest_head)


def _forward(
    tile: Tile,
    scoring: Scoring,
    splits: int,
    out_shape: tuple[int, ...],
    lse_shape: tuple[int, ...],
    call: AttentionCall,
) -> AttentionResult:
    query, key, value = _readable(call.query), _readable(call.key), _readable(call.value)
    out, lse = query.new_empty(out_shape), query.new_empty(lse_shape, dtype=torch.float32)
    # The log-sum-exp stands in for what a call lacks, so that one compiled kernel serves all calls.
    sinks = lse if call.sinks is None else call.sinks.float().contiguous()
    partial = lse.new_empty(splits * (out.numel() + lse.numel())) if splits > 1 else lse
    pointers = query, key, value, _ranges(call), sinks, out, lse, partial
    strides = query.stride(), key.stride(), value.stride()
    launch(triton_launch.forward, pointers, tile, scoring, sinks is not lse, splits, strides)
    if splits > 1:
        launch(triton_launch.merge, (partial, out, lse), splits)
    return AttentionResult(out, lse)


def _scoring(call: AttentionCall) -> Scoring:
    return Scoring(call.scale, call.softcap, call.window, call.uncut is not None and call.uncut.is_flat)


def _ranges(call: AttentionCall) -> Tensor | None:
    if (segments := call.segments) is None:
        return None if call.ranges is None else call.ranges.contiguous()
    bounds = segments.cu_queries, segments.cu_keys
    return triton_launch.ranges_of(
        (*bounds, *bounds), len(call.query), len(call.key), call.window, False, "dense"
    )


def _readable(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    return tensor if strides[-1] == 1 and strides[-3] <= _MAX_TOKEN_STRIDE else tensor.contiguous()

"""Every attention call on kernels that know only dense, square-causal or biased ones.

A call is cut by sequence, by key head and by block of queries. Keys are viewed, never repeated, and
a window becomes a bias no larger than one block.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends.alignment import conform, conform_call, unpad, unpad_gradients
from rocm_accel.ops.attention.call import (
    CAUSAL,
    FULL,
    AttentionCall,
    AttentionGradients,
    AttentionResult,
    Window,
)
from rocm_accel.ops.attention.launches import Attend

_QUERY_BLOCK = 1024


class _Tile(NamedTuple):
    queries: slice
    keys: slice
    heads: slice
    key_heads: slice
    causal: bool
    #: Where a bias has to hide keys, this is the first query's position among the tile's keys.
    position: int | None


class TiledKernel(ABC):
    """Subclasses run one dense tile: ``FULL``, or ``CAUSAL`` and square without a bias."""

    groups_heads = False
    #: How many tensors ``forward_tile`` returns as its state.
    state_size = 0

    @abstractmethod
    def forward_tile(self, tile: AttentionCall) -> AttentionResult: ...

    @abstractmethod
    def backward_tile(
        self, tile: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients: ...

    def launcher(self, call: AttentionCall) -> Attend:
        return functools.partial(self._forward, list(self._tiles(call)))

    def _forward(self, tiles: list[_Tile], call: AttentionCall) -> AttentionResult:
        query, key, value = conform_call(call)
        if call.segments is not None:
            query, key, value = query[None], key[None], value[None]
        batch, queries, heads, _ = query.shape
        out = query.new_empty(query.shape)
        lse = out.new_empty((batch, heads, queries), dtype=torch.promote_types(out.dtype, torch.float32))
        state: list[Tensor] = []
        for tile in tiles:
            result = self.forward_tile(self._cut(call, tile, query, key, value))
            out[:, tile.queries, tile.heads] = result.out
            lse[:, tile.heads, tile.queries] = result.lse
            state += result.state
        if call.segments is not None:
            out, lse = out[0], lse[0]
        return AttentionResult(unpad(out, call.value), lse, tuple(state))

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        query, key, value = (x if call.segments is None else x[None] for x in conform_call(call))
        out, lse = result.out, result.lse
        if call.segments is not None:
            out, lse, grad_out = out[None], lse[None], grad_out[None]
        out, grad_out = (conform(x, value.shape[-1]) for x in (out, grad_out))
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(x, dtype=lse.dtype) for x in (key, value))
        grad_bias = torch.zeros_like(call.bias) if bias_grad and call.bias is not None else None

        for number, tile in enumerate(self._tiles(call)):
            rows = (slice(None), tile.queries, tile.heads)
            state = result.state[number * self.state_size : (number + 1) * self.state_size]
            part = AttentionResult(
                out[rows].contiguous(), lse[:, tile.heads, tile.queries].contiguous(), state
            )
            gradients = self.backward_tile(
                self._cut(call, tile, query, key, value), part, grad_out[rows].contiguous(), bias_grad
            )
            grad_query[rows] = gradients.query
            for total, gradient in ((grad_key, gradients.key), (grad_value, gradients.value)):
                target = total[:, tile.keys, tile.key_heads]
                target += gradient.to(total.dtype).sum_to_size(target.shape)
            if grad_bias is not None and gradients.bias is not None:
                grad_bias[:, tile.heads, tile.queries, tile.keys] = gradients.bias

        totals = [x.to(out.dtype) for x in (grad_query, grad_key, grad_value)]
        query, key, value = totals if call.segments is None else [x[0] for x in totals]
        return unpad_gradients(AttentionGradients(query, key, value, grad_bias), call)

    def _tiles(self, call: AttentionCall) -> Iterator[_Tile]:
        heads, key_heads = call.query.shape[-2], call.key.shape[-2]
        group = heads // key_heads
        head_slices = [(slice(None), slice(None))]
        if group > 1 and not self.groups_heads:
            head_slices = [(slice(h * group, (h + 1) * group), slice(h, h + 1)) for h in range(key_heads)]
        if call.segments is None:
            sequences = [(range(call.query.shape[1]), range(call.key.shape[1]))]
        else:
            sequences = list(call.segments.ranges())

        for queries, keys in sequences:
            causal = call.window == CAUSAL and len(queries) == len(keys) and call.bias is None
            if causal or call.window == FULL:
                blocks: Iterator[tuple[range, range, int | None]] = iter([(queries, keys, None)])
            else:
                blocks = _query_blocks(queries, keys, call.window)
            for block, seen, position in blocks:
                for head_slice in head_slices:
                    yield _Tile(_slice(block), _slice(seen), *head_slice, causal, position)

    def _cut(
        self, call: AttentionCall, tile: _Tile, query: Tensor, key: Tensor, value: Tensor
    ) -> AttentionCall:
        query = query[:, tile.queries, tile.heads]
        key, value = key[:, tile.keys, tile.key_heads], value[:, tile.keys, tile.key_heads]
        if not self.groups_heads:
            key, value = key.expand(-1, -1, query.shape[2], -1), value.expand(-1, -1, query.shape[2], -1)
        bias = None if call.bias is None else call.bias[:, tile.heads, tile.queries, tile.keys]
        if tile.position is not None:
            positions = torch.arange(tile.position, tile.position + query.shape[1], device=query.device)
            visible = call.window.visible(positions, key.shape[1])
            bias = torch.where(visible, query.new_zeros(()) if bias is None else bias, -torch.inf)
            bias = bias.expand(query.shape[0], query.shape[2], -1, -1)
        window = CAUSAL if tile.causal else FULL
        return AttentionCall(query, key, value, call.scale, window, None, bias, call.dropout)


def _query_blocks(queries: range, keys: range, window: Window) -> Iterator[tuple[range, range, int]]:
    for start in range(0, len(queries), _QUERY_BLOCK):
        block = queries[start : start + _QUERY_BLOCK]
        position = start + len(keys) - len(queries)
        first = 0 if window.left is None else max(position - window.left, 0)
        seen = keys[first : None if window.right is None else position + len(block) + window.right]
        yield block, seen, position - first


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)

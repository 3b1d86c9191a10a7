"""torch's flash attention op: half precision, grouped heads, packed sequences and windows, but no bias."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends.alignment import conform, conform_call, unpad, unpad_gradients
from rocm_accel.ops.attention.call import (
    CAUSAL,
    FULL,
    AttentionCall,
    AttentionGradients,
    AttentionResult,
    Segments,
)
from rocm_accel.ops.attention.launches import Attend


class FlashKernel(NamedTuple):
    """CUDA and ROCm share the op's schema but not its meaning. The defaults are CUDA's."""

    #: Window numbers count from the first query and key, not from the last.
    windows_top_left: bool = False
    lse_base_two: bool = False
    #: Packed calls have a [sequences, heads, longest] log-sum-exp whose padding is never written.
    lse_padded: bool = False

    def launcher(self, call: AttentionCall) -> Attend:
        return functools.partial(self._forward, *self._arguments(call))

    def _forward(self, positional: Any, keywords: Any, call: AttentionCall) -> AttentionResult:
        out, lse, rng_state, rng_offset, _ = torch.ops.aten._flash_attention_forward.default(
            *conform_call(call), *positional, False, **keywords
        )
        if self.lse_padded and call.segments is not None:
            sequence, position = _token_coordinates(call.segments, out.shape[0])
            lse = lse[sequence, :, position].T
        if self.lse_base_two:
            lse = lse * math.log(2)
        return AttentionResult(unpad(out, call.value), lse, (rng_state, rng_offset))

    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        query, key, value = conform_call(call)
        lse = result.lse / math.log(2) if self.lse_base_two else result.lse
        if self.lse_padded and (segments := call.segments) is not None:
            padded = lse.new_zeros(len(segments.query_lengths), lse.shape[0], segments.max_queries)
            sequence, position = _token_coordinates(segments, query.shape[0])
            padded[sequence, :, position] = lse.T
            lse = padded
        grad_out, out = conform(grad_out, value.shape[-1]), conform(result.out, value.shape[-1])
        positional, keywords = self._arguments(call)
        gradients = torch.ops.aten._flash_attention_backward.default(
            grad_out, query, key, value, out, lse.contiguous(), *positional, *result.state, **keywords
        )
        return unpad_gradients(AttentionGradients(*gradients), call)

    def _arguments(self, call: AttentionCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bounds: tuple[Tensor | None, Tensor | None] = (None, None)
        if call.segments is None:
            queries, keys = call.query.shape[1], call.key.shape[1]
        else:
            bounds = call.segments.cu_queries, call.segments.cu_keys
            queries, keys = call.segments.max_queries, call.segments.max_keys
        keywords: dict[str, Any] = {"scale": call.scale}
        causal = call.window.right == 0
        if call.window not in (FULL, CAUSAL):
            # Both bounds are always given: -1 is a real offset on some versions, and a lone bound
            # can be anchored differently from the causal edge.
            shift = keys - queries if self.windows_top_left else 0
            left, right = call.window
            keywords["window_size_left"] = keys if left is None else left - shift
            keywords["window_size_right"] = keys if right is None else right + shift
            causal = causal and shift == 0
        return (*bounds, queries, keys, call.dropout, causal), keywords


def _token_coordinates(segments: Segments, tokens: int) -> tuple[Tensor, Tensor]:
    bounds = segments.cu_queries
    token = torch.arange(tokens, dtype=bounds.dtype, device=bounds.device)
    sequence = torch.searchsorted(bounds, token, right=True) - 1
    return sequence, token - bounds[sequence]

"""torch's memory-efficient attention op: the GPU kernel for fp32 and for a bias.

Its own windows, packed sequences and bottom-right masks are never used. ROCm ignores the first,
mis-sizes the second in some builds, and has no kernel for a causal mask together with a bias.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends.alignment import is_aligned
from rocm_accel.ops.attention.backends.aten_tiles import TiledKernel
from rocm_accel.ops.attention.call import CAUSAL, AttentionCall, AttentionGradients, AttentionResult

_NO_MASK, _CAUSAL_TOP_LEFT = 0, 1
_BIAS_ALIGNMENT = 16


class EfficientKernel(TiledKernel):
    state_size = 2

    def __init__(self, lse_multiple: int, lse_unit: float = 1.0) -> None:
        """The op pads its log-sum-exp to ``lse_multiple`` queries; times ``lse_unit`` it is a natural log."""
        self._lse_multiple = lse_multiple
        self._lse_unit = lse_unit

    def forward_tile(self, tile: AttentionCall) -> AttentionResult:
        out, lse, seed, offset, _, _ = torch.ops.aten._efficient_attention_forward.default(
            *(tile.query, tile.key, tile.value, _aligned_bias(tile.bias)),
            *(None, None, None, None),
            *(tile.dropout, _mask_type(tile), True),
            scale=tile.scale,
        )
        return AttentionResult(out, lse[..., : out.shape[1]] * self._lse_unit, (seed, offset))

    def backward_tile(
        self, tile: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        queries, keys = tile.query.shape[1], tile.key.shape[1]
        padding = (0, -queries % self._lse_multiple)
        lse = torch.nn.functional.pad(result.lse / self._lse_unit, padding, value=torch.inf)
        gradients = torch.ops.aten._efficient_attention_backward.default(
            *(grad_out, tile.query, tile.key, tile.value, _aligned_bias(tile.bias), result.out),
            *(None, None, queries, keys),
            *(lse, tile.dropout, *result.state, _mask_type(tile), bias_grad),
            scale=tile.scale,
        )
        return AttentionGradients(*gradients)


def _mask_type(tile: AttentionCall) -> int:
    return _CAUSAL_TOP_LEFT if tile.window == CAUSAL else _NO_MASK


def _aligned_bias(bias: Tensor | None) -> Tensor | None:
    if bias is None or is_aligned(bias):
        return bias
    keys = bias.shape[-1]
    # Batches and heads that share their values keep sharing them.
    distinct = bias[tuple(slice(1) if stride == 0 else slice(None) for stride in bias.stride()[:2])]
    rows = bias.new_empty((*distinct.shape[:-1], keys + -keys % _BIAS_ALIGNMENT))
    return rows[..., :keys].copy_(distinct).expand(bias.shape)

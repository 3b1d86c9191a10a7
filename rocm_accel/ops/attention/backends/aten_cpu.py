"""torch's fused CPU attention op."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.attention.backends.aten_tiles import TiledKernel
from rocm_accel.ops.attention.call import CAUSAL, AttentionCall, AttentionGradients, AttentionResult
from rocm_accel.ops.attention.reference import attention_scores
from rocm_accel.system import devices

_GROUPS_HEADS_FROM = (2, 10)


class CpuKernel(TiledKernel):
    def __init__(self) -> None:
        self.groups_heads = devices.torch_release() >= _GROUPS_HEADS_FROM

    def forward_tile(self, tile: AttentionCall) -> AttentionResult:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            *(tile.query.transpose(1, 2), tile.key.transpose(1, 2), tile.value.transpose(1, 2)),
            is_causal=tile.window == CAUSAL,
            attn_mask=tile.bias,
            scale=tile.scale,
        )
        is_lost = _rows_of_nan(tile, lse)
        out, lse = out.masked_fill(is_lost[..., None], torch.nan), lse.masked_fill(is_lost, torch.nan)
        return AttentionResult(out.transpose(1, 2), lse)

    def backward_tile(
        self, tile: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        # The op sums over a group's heads in its inputs' dtype, which is too coarse in 16 bits.
        is_grouped = tile.query.shape[2] != tile.key.shape[2]
        dtype = result.lse.dtype if is_grouped else tile.query.dtype
        tensors = (x.to(dtype) for x in (grad_out, tile.query, tile.key, tile.value, result.out))
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *_heads_first(*tensors),
            result.lse,
            0.0,
            tile.window == CAUSAL,
            attn_mask=None if tile.bias is None else tile.bias.to(dtype),
            scale=tile.scale,
        )
        query, key, value = _heads_first(*gradients)
        return AttentionGradients(
            query, key, value, _bias_gradient(tile, result, grad_out) if bias_grad else None
        )


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _rows_of_nan(tile: AttentionCall, lse: Tensor) -> Tensor:
    """The op may give zeros where a score is infinite, and take a row of NaN scores for a hidden one.

    It then gives an ``lse`` of zero too, so the score of one visible key has to tell the two apart.
    """
    query, key = _heads_first(tile.query, tile.key)
    bias, seen = (
        (lse.new_zeros(()), torch.zeros_like(lse, dtype=torch.long))
        if tile.bias is None
        else tile.bias.max(-1)
    )
    index = seen.reshape(*key.shape[:2], -1, 1).expand(-1, -1, -1, key.shape[-1])
    score = (query.to(lse.dtype) * key.gather(2, index).view(query.shape)).sum(-1) + bias
    # That one score may be -inf, while the other keys hold NaNs.
    has_nan_key = key.amax((2, 3)).isnan().repeat_interleave(query.shape[1] // key.shape[1], 1)
    return lse.isposinf() | ((lse == 0) & (score.isnan() | has_nan_key[..., None]))


def _bias_gradient(tile: AttentionCall, result: AttentionResult, grad_out: Tensor) -> Tensor:
    """The op returns none, so it is rebuilt from the scores, which are no larger than the bias."""
    dtype = result.lse.dtype
    weights = (attention_scores(tile, dtype) - result.lse[..., None]).exp()
    value = tile.value.to(dtype).repeat_interleave(tile.query.shape[2] // tile.value.shape[2], dim=2)
    grad_out = grad_out.to(dtype)
    grad_weights = torch.einsum("bqhd,bkhd->bhqk", grad_out, value)
    return weights * (grad_weights - (grad_out * result.out).sum(-1).transpose(1, 2)[..., None])

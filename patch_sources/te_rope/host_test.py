"""Fused RoPE on AITER. Run with NVTE_USE_AITER_ROPE=1."""

from typing import Any
from unittest import mock

import pytest
import torch
from transformer_engine.pytorch.attention.rope import FusedRoPEFunc, apply_rotary_pos_emb

pytestmark = pytest.mark.skipif(not FusedRoPEFunc.has_aiter_rope(), reason="AITER RoPE is not in use")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = {"sbhd": (12, 3, 2, 64), "bshd": (3, 12, 2, 64), "thd": (12, 2, 64)}


def count_aiter_calls(t: torch.Tensor, freqs: torch.Tensor, **options: Any) -> int:
    """Compares both passes with the unfused implementation."""
    from transformer_engine.pytorch.attention.aiter_rope import AiterRope

    gradient = torch.randn_like(t.requires_grad_())
    with mock.patch.object(AiterRope, "rotate", autospec=True, side_effect=AiterRope.rotate) as rotate:
        fused = apply_rotary_pos_emb(t, freqs, fused=True, **options)
        fused_gradient = torch.autograd.grad(fused, t, gradient)
    unfused = apply_rotary_pos_emb(t.float(), freqs, fused=False, **options).to(t.dtype)
    torch.testing.assert_close(fused, unfused)
    torch.testing.assert_close(fused_gradient, torch.autograd.grad(unfused, t, gradient))
    assert fused.is_contiguous()
    return rotate.call_count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [64, 32])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tensor_format", SHAPES)
def test_aiter_rope(tensor_format: str, interleaved: bool, width: int, dtype: torch.dtype) -> None:
    t = torch.randn(SHAPES[tensor_format], dtype=dtype, device=DEVICE)
    freqs = torch.randn(12, 1, 1, width, device=DEVICE)
    options: dict[str, Any] = {"tensor_format": tensor_format, "interleaved": interleaved}
    if tensor_format == "thd":
        options["cu_seqlens"] = torch.tensor([0, 5, 12], dtype=torch.int32, device=DEVICE)
    assert count_aiter_calls(t, freqs, **options) == 2


def test_context_parallelism_keeps_the_native_kernel() -> None:
    t, freqs = torch.randn(SHAPES["thd"], device=DEVICE), torch.randn(24, 1, 1, 64, device=DEVICE)
    bounds = torch.tensor([0, 8, 24], dtype=torch.int32, device=DEVICE)
    assert count_aiter_calls(t, freqs, tensor_format="thd", cu_seqlens=bounds, cp_size=2, cp_rank=1) == 0

# mypy: disable-error-code="import-not-found, import-untyped", allow-untyped-defs
"""Fused RoPE on AITER. Run with NVTE_USE_AITER_ROPE=1."""

from unittest import mock

import pytest
import torch

from transformer_engine.pytorch.attention.rope import FusedRoPEFunc, apply_rotary_pos_emb

pytestmark = pytest.mark.skipif(not FusedRoPEFunc.has_aiter_rope(), reason="AITER RoPE is off")

DEVICE = "cuda"
SHAPES = {"sbhd": (12, 3, 2, 64), "bshd": (3, 12, 2, 64), "thd": (12, 2, 64)}


@pytest.fixture
def aiter_backward():
    import aiter

    with mock.patch.object(aiter, "rope_bwd_impl", wraps=aiter.rope_bwd_impl) as kernel:
        yield kernel


def compare_with_unfused(t, freqs, grad_output, **options):
    t.requires_grad_()
    fused = apply_rotary_pos_emb(t, freqs, fused=True, **options)
    unfused = apply_rotary_pos_emb(t.float(), freqs, fused=False, **options).to(t.dtype)
    torch.testing.assert_close(fused, unfused)
    torch.testing.assert_close(
        torch.autograd.grad(fused, t, grad_output), torch.autograd.grad(unfused, t, grad_output)
    )
    assert fused.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rotary_dim", [64, 32])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd"])
def test_aiter_rope(tensor_format, interleaved, rotary_dim, dtype, aiter_backward):
    t, grad_output = torch.randn(2, *SHAPES[tensor_format], dtype=dtype, device=DEVICE)
    freqs = torch.randn(16, 1, 1, rotary_dim, device=DEVICE)
    options = {"tensor_format": tensor_format, "interleaved": interleaved}
    compare_with_unfused(t, freqs, grad_output, **options)
    aiter_backward.assert_called_once()


def test_strides_that_aiter_rejects(aiter_backward):
    t = torch.randn(12, 3, 64, 2, device=DEVICE).transpose(2, 3)
    grad_of_sum = t.new_ones(()).expand_as(t)
    compare_with_unfused(t, torch.randn(12, 1, 1, 64, device=DEVICE), grad_of_sum)
    aiter_backward.assert_called_once()


def test_thd_keeps_the_native_kernel(aiter_backward):
    t, grad_output = torch.randn(2, *SHAPES["thd"], device=DEVICE)
    freqs = torch.randn(12, 1, 1, 64, device=DEVICE)
    cu_seqlens = torch.tensor([0, 5, 12], dtype=torch.int32, device=DEVICE)
    compare_with_unfused(t, freqs, grad_output, tensor_format="thd", cu_seqlens=cu_seqlens)
    aiter_backward.assert_not_called()

# mypy: disable-error-code="import-not-found, import-untyped", allow-untyped-defs
"""Attention on PyTorch's AOTriton. Run with NVTE_USE_TORCH_AOTRITON=1."""

from unittest import mock

import pytest
import torch

from transformer_engine.pytorch.attention.dot_product_attention import backends, torch_aotriton

pytestmark = pytest.mark.skipif(
    backends.UnfusedDotProductAttention is not torch_aotriton.AOTritonDotProductAttention,
    reason="AOTriton attention is off",
)

DEVICE = "cuda"
BATCH, SEQLEN, HEADS, GQA_GROUPS, HEAD_DIM = 3, 40, 4, 2, 64


def run(backend, inputs, grad_output, dtype, **options):
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    output = backend(HEAD_DIM**-0.5)({}, *inputs, **options)
    grads = torch.autograd.grad(output, inputs, grad_output.to(dtype))
    return [x.float() for x in (output, *grads)]


def compare_with_unfused(qkv_format, dtype, **options):
    """Check both passes against the unfused backend in FP32. Return whether AOTriton ran."""
    tokens = (BATCH, SEQLEN) if qkv_format == "bshd" else (SEQLEN, BATCH)
    *inputs, grad_output = (
        torch.randn(*tokens, heads, HEAD_DIM, dtype=dtype, device=DEVICE)
        for heads in (HEADS, GQA_GROUPS, GQA_GROUPS, HEADS)
    )
    grad_output = grad_output.flatten(-2)
    options["qkv_layout"] = "_".join([qkv_format] * 3)
    aotriton = torch_aotriton.AOTritonDotProductAttention
    flash_attention = torch_aotriton._flash_attention
    with mock.patch.object(torch_aotriton, "_flash_attention", wraps=flash_attention) as kernel:
        actual = run(aotriton, inputs, grad_output, dtype, **options)
    expected = run(aotriton.__base__, inputs, grad_output, torch.float32, **options)
    tolerance = 2.5e-2 if dtype == torch.bfloat16 else 5e-3
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    return kernel.called


def padding_mask():
    seqlens = torch.tensor([SEQLEN, 1, 23], device=DEVICE)
    return torch.arange(SEQLEN, device=DEVICE) >= seqlens.view(BATCH, 1, 1, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mask_type", ["no_mask", "causal", "padding", "padding_causal"])
@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd"])
def test_masks(qkv_format, mask_type, dtype):
    mask = padding_mask() if "padding" in mask_type else None
    used = compare_with_unfused(qkv_format, dtype, attn_mask_type=mask_type, attention_mask=mask)
    assert used == (mask_type != "padding_causal" or torch_aotriton._can_mask_packed_sequences())


@pytest.mark.parametrize(("mask_type", "window"), [("causal", (7, 0)), ("no_mask", (7, 3))])
def test_sliding_window(mask_type, window):
    used = compare_with_unfused("bshd", torch.float16, attn_mask_type=mask_type, window_size=window)
    assert used == (torch_aotriton._get_aotriton_version() >= (0, 11, 2))


def test_left_padding_stays_unfused():
    mask = padding_mask().flip(-1)
    assert not compare_with_unfused(
        "bshd", torch.float16, attn_mask_type="padding_causal", attention_mask=mask
    )


def test_fp32_stays_unfused():
    assert not compare_with_unfused("bshd", torch.float32, attn_mask_type="causal")

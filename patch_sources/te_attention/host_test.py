"""Attention on torch's AOTriton ops. Run with NVTE_USE_TORCH_AOTRITON=1."""

from typing import Any
from unittest import mock

import pytest
import torch
from transformer_engine.pytorch.attention.dot_product_attention.backends import UnfusedDotProductAttention

PLAIN = UnfusedDotProductAttention.__base__
pytestmark = pytest.mark.skipif(PLAIN is torch.nn.Module, reason="AOTriton through torch is not in use")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUERIES, KEYS, BATCH, HEADS, HEAD_DIM = 24, 40, 2, 4, 64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("key_heads", [HEADS, 2])
@pytest.mark.parametrize(
    ("mask", "window"),
    [("no_mask", (-1, -1)), ("causal", (-1, 0)), ("causal_bottom_right", (7, 0)), ("padding", (-1, -1))],
)
def test_aotriton_attention(mask: str, window: tuple[int, int], key_heads: int, dtype: torch.dtype) -> None:
    from transformer_engine.pytorch.attention.dot_product_attention.aotriton import AotritonAttention

    shapes = [(QUERIES, BATCH, HEADS, HEAD_DIM), *[(KEYS, BATCH, key_heads, HEAD_DIM)] * 2]
    inputs = [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes]
    gradient = torch.randn(QUERIES, BATCH, HEADS * HEAD_DIM, dtype=dtype, device=DEVICE)
    options: dict[str, Any] = {"qkv_layout": "sbhd_sbhd_sbhd", "attn_mask_type": mask, "window_size": window}
    if mask == "padding":
        lengths = torch.tensor([24, 9], device=DEVICE).view(BATCH, 1, 1, 1)
        options["attention_mask"] = tuple(torch.arange(n, device=DEVICE) >= lengths for n in (QUERIES, KEYS))

    def run(layer_class: Any, dtype: torch.dtype) -> list[torch.Tensor]:
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = layer_class(HEAD_DIM**-0.5, "cross")({}, *leaves, **options)
        return [x.float() for x in (out, *torch.autograd.grad(out, leaves, gradient.to(dtype)))]

    with mock.patch.object(
        AotritonAttention, "backward", autospec=True, side_effect=AotritonAttention.backward
    ) as backward:
        results = run(UnfusedDotProductAttention, dtype)
    assert backward.called
    for result, expected in zip(results, run(PLAIN, torch.float32), strict=True):
        assert (result - expected).abs().max() <= 2 * torch.finfo(dtype).eps * expected.abs().max()

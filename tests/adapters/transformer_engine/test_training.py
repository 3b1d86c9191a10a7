"""A whole ``TransformerLayer``, whose other kernels need a GPU."""

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.attention import RotaryPositionEmbedding

import rocm_accel
from tests.support import ATTENTION, needs_gpu

STEPS = 50


def train():
    torch.manual_seed(0)
    layer = te.TransformerLayer(
        512, 1024, 8, num_gqa_groups=2, window_size=(64, 0), hidden_dropout=0.1, attention_dropout=0.0
    )
    optimiser = torch.optim.AdamW(layer.parameters(), lr=1e-3)
    freqs, x = RotaryPositionEmbedding(64)(256), torch.randn(256, 4, 512, device="cuda")
    losses = []
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            out = layer(x, rotary_pos_emb=freqs)
        # The target is the token before, which only attention can supply.
        loss = (out.float() - x - x.roll(1, 0)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@needs_gpu
@pytest.mark.parametrize("rescued", [False, True])
def test_the_loss_curve_is_that_of_stock_te(rescued, routes, request):
    """Hidden dropout is on, so a shifted random stream would show."""
    if rescued:
        request.getfixturevalue("fork")
    stock = train()
    rocm_accel.enable(anywhere=True, strict=True, attention=None if rescued else ATTENTION)
    ours = train()
    difference = float(((ours - stock) / stock).abs().max())
    print(f"loss {stock[0]:.4f} to {stock[-1]:.4f}; largest relative difference {difference:.1e}")
    assert stock[-1] < 0.8 * stock[0]
    assert difference < torch.finfo(torch.bfloat16).eps
    assert (routes.calls("attention"), routes.calls("rope")) == ({ATTENTION: STEPS}, {"triton": 2 * STEPS})

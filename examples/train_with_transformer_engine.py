"""Train an attention block that is built from Transformer Engine's RoPE and attention.

    python examples/train_with_transformer_engine.py

It needs a GPU. ``ROCM_ACCEL=0`` gives the stock run. RoPE is routed, and so is attention where Transformer
Engine would not fuse its grouped heads and window.
"""

import argparse

import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb

import rocm_accel

HEADS, KEY_HEADS, HEAD_DIM = 4, 2, 32
WIDTH = HEADS * HEAD_DIM


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_DIM, device="cuda")
        self.attention = te.DotProductAttention(
            HEADS, HEAD_DIM, num_gqa_groups=KEY_HEADS, attn_mask_type="causal", window_size=(3, 0)
        )
        self.out = torch.nn.Linear(WIDTH, WIDTH, device="cuda")

    def forward(self, x, freqs):
        heads = self.qkv(x).bfloat16().unflatten(-1, (-1, HEAD_DIM))
        q, k, v = heads.split((HEADS, KEY_HEADS, KEY_HEADS), dim=2)
        # Without fused=True, RoPE is plain PyTorch and is not routed.
        q, k = (apply_rotary_pos_emb(y, freqs, fused=True) for y in (q, k))
        return self.out(self.attention(q, k, v.contiguous()).float())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--length", type=int, default=1024, help="the tokens in a sequence")
    options = parser.parse_args(arguments)

    # On an AMD GPU, enable() needs no argument.
    rocm_accel.enable(anywhere=True)

    torch.manual_seed(0)
    block, freqs = Block(), RotaryPositionEmbedding(HEAD_DIM)(options.length)
    optimiser = torch.optim.AdamW(block.parameters(), lr=3e-3)
    x = torch.randn(options.length, 2, WIDTH, device="cuda")
    losses = []
    for step in range(options.steps):
        # The target is the token before, which only attention can supply.
        loss = (block(x, freqs)[1:] - x[:-1]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    print(rocm_accel.report())
    return losses


if __name__ == "__main__":
    main()

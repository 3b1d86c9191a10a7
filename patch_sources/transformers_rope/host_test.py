import os
import unittest
from unittest import mock

import torch
from transformers import LlamaConfig, LlamaModel
from transformers.models.llama import modeling_llama

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@unittest.skipUnless(
    torch.version.hip and os.environ.get("TRANSFORMERS_USE_AITER_ROPE") == "1", "test requires AITER RoPE"
)
class AiterRopeTest(unittest.TestCase):
    def test_each_row_has_its_own_positions_and_a_gradient(self) -> None:
        from transformers.integrations.aiter_rope import AiterRope

        LlamaModel(LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1))
        inputs = [torch.randn(3, heads, 7, 64, device=DEVICE, requires_grad=True) for heads in (4, 2)]
        gradients = [torch.randn_like(x) for x in inputs]
        cos, sin = torch.randn(2, 3, 7, 64, device=DEVICE)
        with mock.patch.object(AiterRope, "rotate", autospec=True, side_effect=AiterRope.rotate) as rotate:
            actual = modeling_llama.apply_rotary_pos_emb(*inputs, cos, sin)
            actual_gradients = torch.autograd.grad(actual, inputs, gradients)
        expected = tuple(x * cos[:, None] + modeling_llama.rotate_half(x) * sin[:, None] for x in inputs)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(actual_gradients, torch.autograd.grad(expected, inputs, gradients))
        assert rotate.call_count == 2

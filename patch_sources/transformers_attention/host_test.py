import importlib.util
import unittest
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "sliding_window": 5}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def build(model_type: str, implementation: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES, **HEADS, **EXPERTS, initializer_range=0.08)
    model = AutoModel.from_config(config, attn_implementation=implementation)
    return model.to(DEVICE, torch.bfloat16).to(dtype)


def output_and_gradients(model: Any, **inputs: Any) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(64, (2, 16), generator=generator).to(DEVICE)
    output = model(tokens, use_cache=False, **inputs).last_hidden_state
    output.backward(torch.randn(output.shape, generator=generator).to(output))
    return [output.float(), torch.cat([p.grad.flatten() for p in model.parameters()]).float()]


@unittest.skipUnless(torch.version.hip and importlib.util.find_spec("aiter"), "test requires ROCm and AITER")
class AiterAttentionTest(unittest.TestCase):
    def check(self, model_type: str, **inputs: Any) -> None:
        from transformers.integrations.aiter_attention import AiterAttention

        exact = output_and_gradients(build(model_type, "eager", torch.float32), **inputs)
        eager = output_and_gradients(build(model_type, "eager", torch.bfloat16), **inputs)
        with mock.patch.object(
            AiterAttention, "backward", autospec=True, side_effect=AiterAttention.backward
        ) as backward:
            aiter = output_and_gradients(build(model_type, "aiter", torch.bfloat16), **inputs)
        assert backward.call_count >= SIZES["num_hidden_layers"]
        for actual, rival, expected in zip(aiter, eager, exact, strict=True):
            assert (actual - expected).norm() <= 2 * (rival - expected).norm()

    def test_right_padding(self) -> None:
        mask = torch.arange(16) < torch.tensor([[16], [9]])
        self.check("llama", attention_mask=mask.to(DEVICE))

    def test_packing_with_a_sliding_window(self) -> None:
        self.check("mistral", position_ids=(torch.arange(16) % torch.tensor([[16], [9]])).to(DEVICE))

    def test_sinks(self) -> None:
        self.check("gpt_oss")

    def test_it_serves_flash_attention_3(self) -> None:
        assert build("llama", "flash_attention_3", torch.bfloat16).config._attn_implementation == "aiter"

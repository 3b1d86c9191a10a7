# mypy: disable-error-code="import-not-found, import-untyped", allow-untyped-defs
import importlib.util
import unittest
from unittest import mock

from transformers import AutoConfig, AutoModel, is_torch_available
from transformers.testing_utils import require_torch_gpu, torch_device
from transformers.utils.import_utils import is_rocm_platform


if is_torch_available():
    import torch

    from transformers.integrations import aiter_flash_attention


SEQ_LEN = 12
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": {},
    "bloom": {},
}


def get_model(model_type, attn_implementation, dtype):
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    config = AutoConfig.for_model(model_type, **sizes, **heads, **MODELS[model_type], initializer_range=0.05)
    torch.manual_seed(0)
    model = AutoModel.from_config(config, attn_implementation=attn_implementation)
    return model.half().to(torch_device, dtype).eval()


def get_inputs(padding=None):
    input_ids = torch.arange(1, 2 * SEQ_LEN + 1, device=torch_device).view(2, SEQ_LEN)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[0, {None: [], "left": [0, 1, 2], "right": [-3, -2, -1], "hole": [4]}[padding]] = 0
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def run(model, inputs):
    output = model(**inputs).last_hidden_state.float()
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output))
    return output, torch.cat([p.grad.float().flatten() for p in model.parameters() if p.grad is not None])


@require_torch_gpu
@unittest.skipUnless(is_rocm_platform() and importlib.util.find_spec("aiter"), "test requires AITER")
class AiterAttentionTest(unittest.TestCase):
    def compare_with_default(self, model_type, inputs, **reference_inputs):
        """Checks the output, padding included, and the gradients against float32. Returns whether AITER ran."""
        expected = run(get_model(model_type, None, torch.float32), {**inputs, **reference_inputs})
        mha, _ = aiter_flash_attention._import_aiter()
        with mock.patch.object(mha, "_flash_attn_varlen_backward", wraps=mha._flash_attn_varlen_backward) as kernel:
            actual = run(get_model(model_type, "aiter", torch.float16), inputs)
        for x, y in zip(actual, expected, strict=True):
            self.assertLess((x - y).norm(), 5e-3 * y.norm())
        return kernel.called

    def test_causal(self):
        for padding in (None, "left", "right"):
            self.assertTrue(self.compare_with_default("llama", get_inputs(padding)), padding)

    def test_sliding_window_sinks_and_bidirectional(self):
        for model_type, padding in (("mistral", "left"), ("gpt_oss", "right"), ("bert", "right")):
            self.assertTrue(self.compare_with_default(model_type, get_inputs(padding)), model_type)

    def test_padding_between_tokens_falls_back(self):
        for model_type in ("llama", "gpt_oss"):
            self.assertFalse(self.compare_with_default(model_type, get_inputs("hole")), model_type)

    def test_packed_documents_stay_apart_with_a_cache(self):
        position_ids = torch.tensor([[*range(8), *range(4)]], device=torch_device)
        inputs = {"input_ids": get_inputs()["input_ids"][:1], "position_ids": position_ids, "use_cache": True}
        for model_type in ("llama", "mistral"):
            self.assertTrue(self.compare_with_default(model_type, inputs, use_cache=False), model_type)

    def test_model_without_sdpa_raises(self):
        with self.assertRaisesRegex(ValueError, "does not support SDPA"):
            get_model("bloom", "aiter", torch.float16)(**get_inputs())

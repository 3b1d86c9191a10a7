"""LoRA on bitsandbytes' 4-bit weights, without padding."""

import pytest
import torch
import transformers

from tests.adapters.transformers.models import build
from tests.adapters.transformers.unpad.support import compare, padded

pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")


def test_the_padding_goes_and_the_trial_leaves_the_weights_alone(tmp_path, device):
    build("llama", intermediate_size=128).save_pretrained(tmp_path)
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map={"": device}, quantization_config=quantisation
    )
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, config).train()
    before = [weight.detach().clone() for weight in model.parameters()]
    compare(model, padded("right", device), use_cache=False)
    assert all(map(torch.equal, model.parameters(), before))

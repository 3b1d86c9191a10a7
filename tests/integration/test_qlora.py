"""LoRA on bitsandbytes' 4-bit weights: without padding, and generating."""

import pytest
import torch
import transformers

from tests.adapters.transformers.decode import support as decode
from tests.adapters.transformers.models import build
from tests.adapters.transformers.unpad.support import compare, padded

pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")


def quantised(folder, device, **options):
    build("llama", intermediate_size=128).save_pretrained(folder)
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map={"": device}, quantization_config=quantisation
    )
    return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def test_the_padding_goes_and_the_trial_leaves_the_weights_alone(tmp_path, device):
    model = quantised(tmp_path, device).train()
    before = [weight.detach().clone() for weight in model.parameters()]
    compare(model, padded("right", device), use_cache=False)
    assert all(map(torch.equal, model.parameters(), before))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("is_nested", [False, True])
def test_steps_are_replayed_and_a_merge_is_seen(tmp_path, device, graphs, short_stages, rows, is_nested):
    def run():
        model = quantised(tmp_path, device, bnb_4bit_use_double_quant=is_nested).eval()
        decode.generate(model, decode.prompts(device, rows=rows), max_new_tokens=6)
        model.merge_adapter()
        return decode.generate(model, decode.prompts(device, rows=rows), max_new_tokens=6)

    routes = decode.compare(run)
    assert decode.replayed(routes) == 6, routes.reasons("decode")

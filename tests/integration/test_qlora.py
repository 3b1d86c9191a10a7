"""LoRA on bitsandbytes' 4-bit weights."""

import pytest
import torch
import transformers

import rocm_accel
from rocm_accel.adapters.transformers.low_memory import mlps
from tests.adapters.peft.support import BACKEND
from tests.adapters.transformers.decode import support as decode
from tests.adapters.transformers.low_memory import support as low_memory
from tests.adapters.transformers.models import build
from tests.adapters.transformers.unpad.support import compare, padded
from tests.support import assert_near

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


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_lora_is_routed_and_gives_peft_s_results(tmp_path, device, routes, autocast, is_prepared, dropout):
    """``prepare_model_for_kbit_training`` gives the layers fp32 inputs."""
    model = quantised(tmp_path, device, bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_use_double_quant=True)
    layer = model.train().base_model.model.model.layers[0].mlp.up_proj
    layer.lora_dropout["default"] = torch.nn.Dropout(dropout)
    x = torch.randn(3, 40, 64, device=device).to(torch.float32 if is_prepared else torch.bfloat16)
    weights = layer.lora_A.default.weight, layer.lora_B.default.weight

    def run():
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            result = layer(leaf := x.clone().requires_grad_())
        return [result.detach(), *torch.autograd.grad(result, (leaf, *weights), torch.randn_like(result))]

    stock = run()
    rocm_accel.enable(anywhere=True)
    ours = run()
    assert [y.dtype for y in ours] == [y.dtype for y in stock]
    assert_near(ours, stock, 1e-5 if is_prepared and not autocast else 1.6e-2)
    assert routes.calls("lora") == {"torch" if is_prepared and not autocast else BACKEND: 1}


def test_low_memory_tiles_4_bit_layers(tmp_path, device, monkeypatch):
    monkeypatch.setattr(mlps, "TILE_TOKENS", 10)
    model = quantised(tmp_path, device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    routes = low_memory.compare(lambda: low_memory.step(model))
    assert routes.calls("low_memory")["tiled"] == 2
    assert routes.backends("lora") == {"torch"}

"""Real models give stock's results, and the report shows that we produced them."""

import pytest
import torch

import rocm_accel
from rocm_accel.adapters.transformers.attention import lazy_mask
from tests.adapters.transformers import models
from tests.adapters.transformers.models import (
    DECODERS,
    ENCODERS,
    IS_V5,
    batch,
    build,
    logits_and_gradients,
)
from tests.support import ATTENTION, assert_near, needs_gpu

FORMS = ["plain", "ones", "left", "right", "holes", "packed"]
FP32 = 1e-4
# Some models ignore packing, in some versions. The warning for that has its own tests.
pytestmark = pytest.mark.filterwarnings("ignore:.*looks packed")


@pytest.fixture
def dense_masks(monkeypatch):
    built, dense = [], lazy_mask._dense
    monkeypatch.setattr(lazy_mask, "_dense", lambda *arguments: built.append(arguments) or dense(*arguments))
    return built


def assert_routed(routes, dense_masks, model_type, form):
    assert "host" not in routes.backends("rope")
    assert routes.backends("rope") or model_type == "bert"
    if form == "holes":
        # The tests of our own kernel cover these.
        assert "only the triton back end takes padding with holes" in routes.reasons("attention")
    else:
        assert routes.backends("attention") == {ATTENTION}
        assert not dense_masks


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model_type", [*DECODERS, *ENCODERS])
def test_outputs_and_gradients(device, routes, enable, dense_masks, model_type, form):
    inputs = batch(form, device)
    stock = logits_and_gradients(build(model_type, device), inputs)
    enable()
    assert_near(logits_and_gradients(build(model_type, device), inputs), stock, FP32)
    if IS_V5 or model_type in DECODERS:
        assert_routed(routes, dense_masks, model_type, form)


@pytest.mark.parametrize("form", FORMS[:1] + FORMS[2:])
@pytest.mark.parametrize("model_type", DECODERS)
def test_bf16_is_as_accurate_as_stock(device, routes, enable, dense_masks, model_type, form):
    def run(dtype):
        model = build(model_type, device, torch.bfloat16, initializer_range=0.08).to(dtype)
        logits, *gradients = logits_and_gradients(model, batch(form, device))
        return logits.double(), torch.cat([gradient.flatten() for gradient in gradients]).double()

    exact, stock = run(torch.float32), run(torch.bfloat16)
    enable()
    for ours, theirs, wanted in zip(run(torch.bfloat16), stock, exact, strict=True):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()
    assert_routed(routes, dense_masks, model_type, form)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("form", ["plain", "left", "right"])
@pytest.mark.parametrize("model_type", DECODERS)
def test_generate(device, routes, enable, dense_masks, model_type, form, cache):
    if (model_type, cache, IS_V5) == ("deepseek_v3", "static", False):
        pytest.skip("4.57's own static cache cannot hold DeepSeek's values")
    options = {"cache_implementation": cache} if cache == "static" else {}
    stock_tokens, stock_logits = models.generate(build(model_type, device), batch(form, device), **options)
    # Triton's interpreter is slow, and RoPE is called alike for any cache.
    enable(**({"rope": "torch"} if device.type == "cpu" and (form, cache) != ("left", "dynamic") else {}))
    tokens, logits = models.generate(build(model_type, device), batch(form, device), **options)
    assert torch.equal(tokens, stock_tokens)
    assert_near([logits], [stock_logits], FP32)
    # New tokens after right padding leave a hole.
    assert_routed(routes, dense_masks, model_type, "holes" if form == "right" else form)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss"])
def test_a_prompt_fed_in_two_parts(device, routes, enable, model_type):
    inputs = batch("left", device)

    def run():
        model, mask = build(model_type, device), inputs["attention_mask"]
        cache = model(inputs["input_ids"][:, :8], attention_mask=mask[:, :8], use_cache=True).past_key_values
        return model(inputs["input_ids"][:, 8:], attention_mask=mask, past_key_values=cache).logits.detach()

    stock = run()
    enable()
    assert_near([run()], [stock], FP32)
    assert routes.calls("attention") == {ATTENTION: 4}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt_neox", "gpt_oss"])
def test_gradient_checkpointing(device, routes, enable, unvetted, model_type, reentrant):
    stock = logits_and_gradients(build(model_type, device), batch("right", device))
    enable()
    model = build(model_type, device).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(logits_and_gradients(model, batch("right", device)), stock, FP32)
    assert routes.calls("attention") == {ATTENTION: 4}


def test_autocast(device, routes, enable):
    model, inputs = build("llama", device, initializer_range=0.08), batch("packed", device)
    exact = logits_and_gradients(model, inputs)[0]
    with torch.autocast(device.type, torch.bfloat16):
        stock = logits_and_gradients(model, inputs)[0]
        enable()
        ours = logits_and_gradients(model, inputs)[0]
    assert ours.dtype == stock.dtype
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()
    assert "host" not in routes.backends("rope") | routes.backends("attention")


def test_inference_mode_then_training(device, routes, enable, unvetted):
    model, inputs = build("llama", device), batch("left", device)
    stock = logits_and_gradients(model, inputs)
    enable()
    with torch.inference_mode():
        assert_near([model(**inputs).logits], stock[:1], FP32)
    assert_near(logits_and_gradients(model, inputs), stock, FP32)
    assert routes.calls("attention") == {ATTENTION: 4}


@needs_gpu
@pytest.mark.parametrize(
    ("length", "padded", "dtype", "backend", "reason"),
    [
        (4096, True, torch.bfloat16, ATTENTION, ""),
        (4096, False, torch.bfloat16, "host", "already runs this call on a fused kernel"),
        (4096, True, torch.float32, "host", "the flash kernel cannot take"),
        (64, True, torch.bfloat16, "host", "too small to gain"),
    ],
)
def test_a_gpu_call_is_taken_only_for_a_gain(device, routes, length, padded, dtype, backend, reason):
    tokens = torch.ones(4, length, dtype=torch.long, device=device)
    mask = torch.ones_like(tokens)
    mask[0, -5:] = int(not padded)
    rocm_accel.enable(anywhere=True, strict=True)
    build("llama", device, dtype)(tokens, attention_mask=mask)
    assert routes.calls("attention") == {backend: 2}
    assert routes.calls("rope") == {"triton": 2}
    assert reason in routes.reasons("attention")


def test_an_edit_through_data_leaves_eager_attention_s_gradients_alone(device, enable, routes):
    def results():
        model = models.build("gpt_oss", device)
        for layer in model.model.layers:
            layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: [args[0].data.mul_(2), None][1])
        return models.logits_and_gradients(model, models.batch("plain", device))

    stock = results()
    enable()
    assert_near(results(), stock, 1e-4)
    assert routes.calls("attention") == {ATTENTION: 2}

import importlib
import inspect

import pytest
import torch
from transformers.activations import ACT2FN

import rocm_accel
from rocm_accel.adapters.probing.reflection import function_of
from rocm_accel.adapters.transformers.functions import implementation_of
from tests.adapters.transformers.hybrids import OURS, TOLERANCE, has_functions, hybrid
from tests.adapters.transformers.models import batch, build, generate, logits_and_gradients
from tests.adapters.transformers.unpad.support import enable
from tests.support import assert_near


def modeling_of(model):
    return importlib.import_module(type(model).__module__)


def compare(model, device, **settings):
    inputs = batch("right", device)
    stock = logits_and_gradients(model, inputs)
    enable(unpad=False, **settings)
    assert_near(logits_and_gradients(model, inputs), stock, TOLERANCE)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "kimi_linear", "lfm2", "bamba", "jamba"])
def test_training_and_generation_match_stock(device, routes, model_type):
    model, prompts = hybrid(model_type, device), batch("left", device)
    tokens, logits = generate(model, prompts)
    compare(model.train(), device, decode="host")
    assert routes.calls("conv") == {OURS: 1}
    our_tokens, our_logits = generate(model, prompts)
    assert torch.equal(our_tokens, tokens)
    assert_near([our_logits], [logits], TOLERANCE)
    assert routes.calls("conv") == {OURS: 1 + len(logits)}


def test_the_kernels_serve_a_checkpointed_model(device, routes):
    model = hybrid("lfm2", device).train()
    model.gradient_checkpointing_enable()
    compare(model, device, conv="triton")
    assert routes.calls("conv") == {"triton": 2}


def test_a_prompt_may_come_in_two_parts(device, routes):
    model, tokens = hybrid("lfm2", device), batch("plain", device)["input_ids"]
    stock = model(tokens).logits.detach()
    enable(unpad=False, conv="triton")
    with torch.no_grad():
        first = model(tokens[:, :2], use_cache=True)
        rest = model(tokens[:, 2:], past_key_values=first.past_key_values)
    assert_near([torch.cat([first.logits, rest.logits], 1)], [stock], TOLERANCE)
    assert routes.calls("conv") == {"triton": 2}


def test_a_step_with_gradients_is_the_host_s(device, routes):
    model, tokens = hybrid("lfm2", device), batch("plain", device)["input_ids"]
    enable(unpad=False, strict=True)
    model(tokens[:, -1:], past_key_values=model(tokens[:, :-1], use_cache=True).past_key_values)
    assert routes.calls("conv") == {OURS: 1, "host": 1}
    assert "outside torch.no_grad()" in routes.reasons("conv")


def test_another_activation_is_the_host_s(device, routes):
    compare(hybrid("qwen3_next", device, hidden_act="gelu"), device)
    assert routes.calls("conv") == {"host": 1}
    assert "with SiLU or with no activation" in routes.reasons("conv")


def test_a_redefined_activation_is_noticed(device, routes):
    class Doubled(torch.nn.SiLU):
        def forward(self, x):
            return 2 * super().forward(x)

    model = hybrid("qwen3_next", device)
    compare(model, device)
    original = dict.__getitem__(ACT2FN, "silu")
    try:
        ACT2FN["silu"] = Doubled
        ours = logits_and_gradients(model, batch("right", device))
        rocm_accel.disable()
        assert_near(ours, logits_and_gradients(model, batch("right", device)), TOLERANCE)
    finally:
        ACT2FN["silu"] = original
    assert routes.calls("conv") == {OURS: 1, "host": 1}


def test_so_is_a_change_to_its_class(device, routes, monkeypatch):
    model = hybrid("qwen3_next", device)
    compare(model, device)
    rocm_accel.disable()
    monkeypatch.setattr(type(ACT2FN["silu"]), "forward", lambda self, x: x.tanh())
    compare(model, device)
    assert routes.calls("conv") == {OURS: 1, "host": 1}


def test_an_installed_package_keeps_its_calls(device, routes, monkeypatch):
    model = hybrid("lfm2", device)
    function = function_of(modeling_of(model).causal_conv1d_fn)
    reference = inspect.unwrap(function)
    monkeypatch.setattr(implementation_of(function), "cell_contents", lambda *a, **k: 2 * reference(*a, **k))
    compare(model, device, strict=True)
    assert routes.calls("conv") == {"host": 1}
    assert "runs the kernel of tests" in routes.reasons("conv")


def test_the_compiler_traces_the_host_s_code(device, routes):
    model, tokens = hybrid("lfm2", device), batch("plain", device)["input_ids"]
    layer, x = model.model.layers[0].conv, model.model.embed_tokens(tokens).detach()
    stock = layer(x)
    enable(unpad=False)
    assert_near([torch.compile(layer, backend="eager", fullgraph=True)(x).detach()], [stock.detach()], 1e-6)
    assert "torch.compile traced" in routes.reasons("conv")


@pytest.mark.skipif(has_functions(), reason="this transformers has the functions")
def test_older_releases_have_a_row_in_the_report(device, routes):
    compare(build("lfm2", device, layer_types=["conv", "full_attention"]), device, strict=True)
    assert routes.calls("conv") == {"host": 1}
    assert "Lfm2ShortConv: it does not call transformers' causal_conv1d_fn" in routes.reasons("conv")

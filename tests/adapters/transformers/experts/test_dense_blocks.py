"""Llama 4 runs every expert on every token. We run the chosen ones, with the same results."""

import copy

import pytest
import torch
from transformers.models.llama4 import modeling_llama4

import rocm_accel
from rocm_accel import registry
from tests.adapters.transformers.models import batch, build, generate, logits_and_gradients
from tests.support import Products, assert_as_accurate, assert_near, results_and_gradients

SIZES = {"num_local_experts": 8, "head_dim": 16, "intermediate_size_mlp": 32}


def enable(backend="torch", **options):
    others = dict.fromkeys(set(registry.OPS) - {"experts"}, "host")
    rocm_accel.enable(anywhere=True, experts=backend, **others, **options)


def llama4(device, **changes):
    return build("llama4_text", device, **SIZES | changes)


def block_of(model):
    return model.model.layers[0].feed_forward


def step(block, dtype, autocast=None):
    block = copy.deepcopy(block).to(dtype)
    parameters, device = dict(block.named_parameters()), block.router.weight.device
    x = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(3)).half().to(device, dtype)

    def function(x, *values):
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            return torch.func.functional_call(block, dict(zip(parameters, values, strict=True)), x)[0]

    return results_and_gradients(function, [x, *parameters.values()])


@pytest.mark.parametrize(("top_k", "backend"), [(1, "triton"), (3, "torch")])
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_a_model_trains_as_it_does_in_stock(device, routes, top_k, backend, activation):
    model = llama4(device, num_experts_per_tok=top_k, hidden_act=activation)
    stock = logits_and_gradients(model, batch("left", device))
    enable(backend, strict=True)
    assert_near(logits_and_gradients(model, batch("left", device)), stock, 1e-4)
    assert routes.calls("experts") == {backend: 2}


def test_only_the_chosen_experts_are_computed():
    block = block_of(llama4("cpu"))
    enable()
    step(block, torch.float32)
    with Products() as products:
        step(block, torch.float32)
    # Each of the 18 tokens meets the router, the shared expert and one other. Gradients triple that.
    assert products.flops == 18 * 2 * (64 * 8 + 2 * (3 * 64 * 32)) * 3


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float16, None), (torch.float32, torch.float16)])
def test_half_precision_is_as_accurate_as_stock(device, routes, dtype, autocast):
    block = block_of(llama4(device, num_experts_per_tok=2)).half()
    stock, exact = step(block, dtype, autocast), step(block, torch.float64)
    enable()
    ours = step(block, dtype, autocast)
    assert [x.dtype for x in ours] == [x.dtype for x in stock]
    assert_as_accurate(ours, stock, exact)
    assert routes.calls("experts") == {"torch": 1}


def test_autocast_to_the_other_half_precision(device, routes):
    block = block_of(llama4(device)).half().requires_grad_(False)
    x = torch.randn(3, 64, device=device).half()
    with torch.autocast(device.type, torch.bfloat16):
        stock = block(x)
        enable()
        assert_near(block(x), stock, 2 * torch.finfo(torch.bfloat16).eps)
    assert routes.calls("experts") == {"torch": 1}


def test_generation(device, routes):
    model = llama4(device)
    tokens, logits = generate(model, batch("plain", device))
    enable()
    our_tokens, our_logits = generate(model, batch("plain", device))
    assert torch.equal(our_tokens, tokens)
    assert_near([our_logits], [logits], 1e-4)
    assert routes.backends("experts") == {"torch"}


@pytest.mark.parametrize(("backend", "runs_on"), [("torch", "torch"), ("aiter-triton", "host")])
def test_recorded_outputs_are_stock_s_also_where_no_back_end_takes_the_call(device, routes, backend, runs_on):
    def outputs():
        found = model.model(**batch("plain", device), output_router_logits=True, output_hidden_states=True)
        return [*found.hidden_states, *(found.get("router_logits") or ())]

    model = llama4(device).requires_grad_(False)
    stock = outputs()
    enable(backend)
    assert_near(outputs(), stock, 1e-5)
    assert routes.calls("experts") == {runs_on: 2}


def _dense_scores(block, monkeypatch):
    block.router.register_forward_hook(lambda module, inputs, out: (out[1].sigmoid(), out[1]))


def _doubled_experts(block, monkeypatch):
    block.experts.register_forward_hook(lambda module, inputs, out: 2 * out)


def _patched_router(block, monkeypatch):
    def forward(self, x):
        return (logits := x @ self.weight.T).softmax(-1), logits

    monkeypatch.setattr(modeling_llama4.Llama4Router, "forward", forward)


def _own_activation(block, monkeypatch):
    block.experts.act_fn = torch.nn.Softplus()


def _wrapped_experts(block, monkeypatch):
    block.experts = torch.nn.Sequential(block.experts, torch.nn.Tanh())


@pytest.mark.parametrize(
    "change", [_dense_scores, _doubled_experts, _patched_router, _own_activation, _wrapped_experts]
)
def test_a_change_after_the_first_call_is_honoured(device, routes, monkeypatch, change):
    block, x = block_of(llama4(device)).requires_grad_(False), torch.randn(2, 5, 64, device=device)
    enable()
    block(x)
    change(block, monkeypatch)
    ours = block(x)
    assert routes.calls("experts") == {"torch": 1, "host": 1}
    assert routes.reasons("experts").count("Llama4TextMoe") == 1
    rocm_accel.disable()
    assert all(map(torch.equal, ours, block(x)))


def test_so_is_another_number_of_choices_and_a_hook_on_the_shared_expert(device, routes):
    block, x = block_of(llama4(device)).requires_grad_(False), torch.randn(2, 5, 64, device=device)
    enable()
    block(x)
    block.router.top_k = 4
    block.shared_expert.register_forward_hook(lambda module, inputs, out: 2 * out)
    ours = block(x)
    assert routes.calls("experts") == {"torch": 2}
    rocm_accel.disable()
    assert_near(ours, block(x), 1e-5)

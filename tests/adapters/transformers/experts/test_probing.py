"""Which gates our kernels replace. Another known one runs between our products, and the rest on the host."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, silu
from transformers.activations import ACT2FN

import rocm_accel
from rocm_accel.adapters.transformers.experts import wrappers
from rocm_accel.ops.experts import runner
from rocm_accel.ops.experts.activation import Activation
from tests.adapters.transformers.experts.test_wrappers import QWEN, enable, experts_of, step
from tests.adapters.transformers.models import IS_V5, batch, build
from tests.adapters.transformers.test_known_code import Swish, steeper_silu
from tests.support import assert_near

pytestmark = pytest.mark.skipif(not IS_V5, reason="the registry of expert functions came with version 5")


@pytest.fixture
def fused(monkeypatch):
    """For each routed call, the activation that our kernels computed, or None if the module's own ran."""
    seen, run = [], runner.run

    def record(backend, call):
        seen.append(call.activation if isinstance(call.activation, Activation) else None)
        return run(backend, call)

    monkeypatch.setattr(wrappers, "runner", types.SimpleNamespace(run=record))
    return seen


def call(module):
    x, index = torch.randn(3, 64).to(module.down_proj), torch.tensor([[0], [1], [0]])
    return module(x, index, torch.ones_like(x[:, :1]))


def assert_as_stock(module, tolerance=1e-5):
    index = torch.tensor([[0, 1], [1, 0]] * 4)
    rocm_accel.disable()
    stock = step(module, index, True)
    enable()
    assert_near(step(module, index, True), stock, tolerance)


def with_gate(gate, dtype=torch.float32):
    module = experts_of("qwen3_moe", "cpu", dtype)
    members = {"_apply_gate": lambda self, projected: gate(*projected.chunk(2, -1))}
    module.__class__ = type("Variant", (type(module),), members)
    return module


@pytest.mark.parametrize(
    ("name", "function"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("relu2", "relu2")],
)
def test_the_default_gate_and_no_gate(fused, name, function):
    assert_as_stock(module := experts_of("qwen3_moe", "cpu", hidden_act=name))
    module.has_gate, module.up_proj = False, nn.Parameter(module.gate_up_proj[:, :16].clone())
    del module.gate_up_proj
    assert_as_stock(module)
    assert fused == [Activation(function), Activation(function, gated=False)]


def test_gpt_oss_follows_its_attributes(fused):
    enable()
    call(module := experts_of("gpt_oss", "cpu"))
    module.limit, module.alpha = 300, 1.5
    call(module)
    assert fused == [Activation("silu", True, True, *values, 1.0) for values in ((7.0, 1.702), (300.0, 1.5))]


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        (lambda g, u: (silu(g.float()) * u.float()).to(g.dtype), Activation("silu")),
        (lambda g, u: silu(g.clamp(max=10)) * u.clamp(-10, 10), Activation("silu", limit=10.0)),
        (lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7), None),
        (lambda g, u: silu(g.clamp(max=500)) * u, None),
        (lambda g, u: silu(u) * g, None),
        (lambda g, u: g * torch.sigmoid(g).detach() * u, None),
        (lambda g, u: silu(g) * (u @ torch.eye(16).flip(0).to(u)), None),
    ],
)
def test_only_a_host_s_gate_that_the_kernels_match_is_replaced(fused, as_host_code, gate, expected):
    assert_as_stock(with_gate(gate))
    assert fused == [expected]


def test_a_gate_that_draws_leaves_the_random_stream_as_in_stock(fused, as_host_code):
    def state_after():
        torch.manual_seed(0)
        call(module)
        return torch.get_rng_state()

    module = with_gate(lambda g, u: dropout(silu(g), 1e-6) * u)
    stock = state_after()
    enable()
    assert torch.equal(state_after(), stock)
    assert not fused


def test_a_host_s_clamp_in_fp16_is_kept_and_costs_fp32_nothing(fused, as_host_code):
    module = with_gate(lambda g, u: silu(g.clamp(max=1) if g.dtype == torch.float16 else g) * u)
    assert_as_stock(module)
    assert_as_stock(module.half(), 2**-8)
    assert fused == [Activation("silu"), None]


@pytest.mark.parametrize("activation", [Swish(), steeper_silu])
def test_a_learned_activation_or_a_custom_backward_gets_stock_s_gradients(fused, activation):
    module = experts_of("qwen3_moe", "cpu")
    del module.act_fn
    module.act_fn = activation
    assert_as_stock(module)
    assert not fused


@pytest.mark.parametrize("where", ["class", "instance", "hook"])
def test_a_user_s_gate_runs_once_for_each_call_and_never_in_a_probe(fused, where):
    def gate(g, u):
        seen.append(g.shape)
        return silu(g) * u

    seen, module = [], with_gate(gate) if where == "class" else experts_of("qwen3_moe", "cpu")
    if where == "instance":
        module._apply_gate = lambda projected: gate(*projected.chunk(2, -1))
    elif where == "hook":
        module.act_fn.register_forward_hook(lambda _, args, out: seen.append(out.shape))
    enable()
    call(module).sum().backward()
    assert (seen, fused) == ([(3, 16)], [])


@pytest.mark.parametrize(
    "change",
    [
        lambda module, patch: module.act_fn.register_forward_hook(lambda _, args, out: 2 * out),
        lambda module, patch: setattr(module, "act_fn", nn.PReLU(init=0)),
        lambda module, patch: setattr(module, "_apply_gate", lambda x: x[:, ::2].clone()),
        lambda module, patch: patch.setattr(type(module), "_apply_gate", lambda self, x: x[:, ::2].clone()),
        lambda module, patch: patch.setattr(nn.functional, "silu", lambda x, inplace=False: x.tanh()),
    ],
)
def test_after_a_change_to_unknown_code_the_host_runs(fused, routes, change, monkeypatch):
    enable()
    call(module := experts_of("qwen3_moe", "cpu"))
    change(module, monkeypatch)
    call(module)
    assert fused == [Activation("silu")]
    assert "its gate runs code that is not stock" in routes.reasons("experts")


def test_after_a_change_to_another_known_gate_it_runs_between_our_products(fused):
    enable()
    call(module := experts_of("qwen3_moe", "cpu"))
    module.act_fn = ACT2FN["mish"]
    call(module)
    assert fused == [Activation("silu"), None]


def test_the_gate_stays_fused_under_lora_and_the_experts_can_be_freed(fused):
    """PEFT parametrizes the weights for the length of each call."""
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    model = build("qwen3_moe", **QWEN)
    experts, model = weakref.ref(model.model.layers[0].mlp.experts), peft.get_peft_model(model, config)
    enable()
    for _ in range(70):
        model(**batch("plain"))
    del model
    gc.collect()
    assert (set(fused), experts()) == ({Activation("silu")}, None)

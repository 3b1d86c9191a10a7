import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN

from rocm_accel.adapters.transformers.experts.probing import activation_of
from rocm_accel.ops.experts.activation import Activation
from tests.adapters.transformers.models import IS_V5, build

pytestmark = pytest.mark.skipif(not IS_V5, reason="the registry of expert functions came with version 5")


def _mixtral(**changes):
    return build("mixtral", num_local_experts=2, num_hidden_layers=1, **changes).model.layers[0].mlp.experts


class Gated(nn.Module):
    has_gate = True

    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def _apply_gate(self, projected):
        return self.gate(*projected.chunk(2, -1))

    forward = _apply_gate


@pytest.mark.parametrize(
    ("name", "function"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("relu2", "relu2")],
)
def test_the_default_gate_and_no_gate(name, function):
    module = _mixtral(hidden_act=name)
    assert activation_of(module, 64) == Activation(function)
    module.has_gate = False
    assert activation_of(module, 32) == Activation(function, gated=False)


def test_gpt_oss_follows_its_attributes():
    module = build("gpt_oss").model.layers[0].mlp.experts
    assert activation_of(module, 64) == Activation("silu", True, True, 7.0, 1.702, 1.0)
    module.limit, module.alpha = 300, 1.5
    assert activation_of(module, 64) == Activation("silu", True, True, 300.0, 1.5, 1.0)


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        (lambda g, u: (nn.functional.silu(g.float()) * u.float()).to(g.dtype), Activation("silu")),
        (lambda g, u: nn.functional.silu(g.clamp(max=10)) * u.clamp(-10, 10), Activation("silu", limit=10.0)),
        (lambda g, u: nn.functional.silu(g).clamp(max=7) * u.clamp(-7, 7), None),
        (lambda g, u: nn.functional.silu(g.clamp(max=500)) * u, None),
        (lambda g, u: nn.functional.silu(u) * g, None),
        (lambda g, u: g * torch.sigmoid(g).detach() * u, None),
        (lambda g, u: nn.functional.dropout(nn.functional.silu(g), 0.1) * u, None),
        (lambda g, u: g.view(torch.int16) * u, None),
    ],
)
def test_only_a_gate_that_the_kernels_match_is_replaced(gate, expected):
    module, random_state = Gated(gate), torch.get_rng_state()
    assert activation_of(module, 64) == (expected or module._apply_gate)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "change",
    [
        lambda module, patch: module.act_fn.register_forward_hook(lambda *_: pytest.fail("probed")),
        lambda module, patch: setattr(module, "act_fn", ACT2FN["mish"]),
        lambda module, patch: setattr(module, "act_fn", nn.PReLU(init=0, dtype=torch.float64)),
        lambda module, patch: setattr(module, "_apply_gate", lambda x: x[:, ::2]),
        lambda module, patch: patch.setattr(type(module), "_apply_gate", lambda self, x: x[:, ::2]),
        lambda module, patch: patch.setattr(nn.functional, "silu", lambda x, inplace=False: x.tanh()),
    ],
)
def test_after_a_change_the_modules_own_gate_runs(change, monkeypatch):
    module = _mixtral()
    assert activation_of(module, 64) == Activation("silu")
    change(module, monkeypatch)
    assert activation_of(module, 64) == module._apply_gate

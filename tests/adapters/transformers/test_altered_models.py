"""Models that a researcher has altered give stock's results, on whichever route."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers.models.llama import modeling_llama

import rocm_accel
from tests.adapters.transformers.models import IS_V5, batch, build
from tests.support import assert_near

needs_experts = pytest.mark.skipif(not IS_V5, reason="4.57 has no registry of expert functions")


@pytest.fixture
def compare(enable, device):
    """``use`` gets a new model and a function that gives its loss. It returns further results, or None."""

    def run(use, model_type="llama", settings=None, **changes):
        def results():
            model, inputs = build(model_type, device, **changes), batch("plain", device)
            more = use(model, lambda: model(**inputs, use_cache=False).logits.square().mean())
            return [*(more or ()), *(p.grad for p in model.parameters() if p.grad is not None)]

        rocm_accel.disable()
        stock = results()
        enable(**settings or {})
        assert_near(results(), stock, 5e-5)

    return run


@pytest.mark.parametrize(("reentrant", "is_undone"), [(False, True), (True, True), (True, False)])
def test_a_change_for_a_second_pass_before_a_checkpointed_backward(compare, routes, reentrant, is_undone):
    def use(model, loss_of):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss, norm = loss_of(), model.model.layers[1].input_layernorm
        norm.variance_epsilon, eps = 0.5, norm.variance_epsilon
        with torch.no_grad():
            loss_of()
        if is_undone:
            norm.variance_epsilon = eps
        loss.backward()

    compare(use)
    assert "host" not in routes.backends("norm")


def test_a_hook_for_one_of_two_checkpointed_passes(compare, routes):
    def use(model, loss_of):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        first = loss_of()
        with model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None):
            second = loss_of()
        (first + 2 * second + loss_of()).backward()

    compare(use)
    assert routes.calls("glu")["host"] == 2


def test_an_epsilon_that_only_a_row_of_zeros_shows(enable, device, routes):
    enable()
    norm = modeling_llama.LlamaRMSNorm(8, eps=1e-30).to(device)
    assert not norm(torch.zeros(2, 8, device=device)).any()
    assert "too small to measure" in routes.reasons("norm")


@pytest.mark.parametrize(
    ("op", "name", "member"),
    [
        ("norm", "variance_epsilon", property(lambda self: 0.5)),
        ("norm", "weight", property(lambda self: 2 * self._parameters["weight"])),
        ("glu", "act_fn", staticmethod(torch.tanh)),
    ],
)
def test_a_class_that_gains_a_member(compare, routes, op, name, member):
    def use(model, loss_of):
        loss_of()
        kind = modeling_llama.LlamaRMSNorm if op == "norm" else modeling_llama.LlamaMLP
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kind, name, member, raising=False)
            loss_of().backward()

    compare(use)
    assert len(routes.backends(op)) == 2


def test_an_activation_that_works_in_place_is_seen_to(compare, routes):
    def use(model, loss_of):
        mlp, gates = model.model.layers[0].mlp, []
        mlp.act_fn = nn.SiLU(inplace=True)
        mlp.gate_proj.register_forward_hook(lambda _, args, output: gates.append(output.detach()))
        loss_of().backward()
        return gates

    compare(use)
    assert routes.calls("glu")["host"] == 1


def test_a_scripted_activation(compare, routes):
    def use(model, loss_of):
        model.model.layers[0].mlp.act_fn = torch.jit.script(nn.Softsign())
        loss_of().backward()

    compare(use)
    assert routes.calls("glu")["host"] == 1


def test_a_key_that_nothing_uses_has_no_gradient(enable, device, routes):
    enable()
    query, key = (torch.randn(1, 2, 5, 8, device=device, requires_grad=True) for _ in range(2))
    cos, sin = torch.randn(2, 1, 5, 4, device=device).repeat(1, 1, 1, 2)
    modeling_llama.apply_rotary_pos_emb(query, key, cos, sin)[0].sum().backward()
    assert query.grad.any()
    assert key.grad is None
    assert routes.backends("rope") - {"host"}


def test_a_selective_checkpoint_that_saves_everything(compare, routes, device):
    def use(model, loss_of):
        contexts = functools.partial(
            create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
        )
        query, table = (
            torch.ones(1, 2, 5, 8, device=model.device, requires_grad=True),
            torch.ones(1, 5, 8, device=model.device),
        )
        rotate = modeling_llama.apply_rotary_pos_emb
        rotated = torch.utils.checkpoint.checkpoint(
            lambda x: rotate(x, x, table, table)[0].sin(), query, use_reentrant=False, context_fn=contexts
        )
        return torch.autograd.grad(rotated.sum(), query)

    # Triton's interpreter edits tensors that the checkpoint has kept.
    compare(use, settings={"rope": "torch" if device.type == "cpu" else None})
    assert routes.backends("rope") - {"host"}


def test_a_hook_on_gpt_oss_gets_the_attention_weights(compare, routes):
    def use(model, loss_of):
        weights = []
        model.model.layers[0].self_attn.register_forward_hook(
            lambda _, args, output: weights.append(output[1].detach())
        )
        loss_of()
        return weights

    compare(use, "gpt_oss")
    assert routes.calls("attention")["host"] == 1


@needs_experts
@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda block: parametrizations.spectral_norm(block, "down_proj"), "parametrization"),
        (lambda block: setattr(block, "act_fn", nn.RReLU()), "draws random numbers"),
        (lambda block: block.act_fn.register_forward_hook(lambda _, args, y: y.cumsum(0)), "has a hook"),
    ],
)
def test_experts_with_state_or_a_gate_that_sees_the_order_of_rows(compare, routes, alter, reason):
    def use(model, loss_of):
        alter(model.model.layers[0].mlp.experts)
        torch.manual_seed(0)
        loss_of().backward()

    compare(use, "mixtral", num_local_experts=4)
    assert routes.calls("experts")["host"] == 1
    assert reason in routes.reasons("experts")


@needs_experts
def test_a_small_threshold_in_a_gate_is_kept(compare, routes):
    def use(model, loss_of):
        model.model.layers[0].mlp.experts.act_fn = nn.Threshold(1e-4, 0)
        loss_of().backward()

    compare(use, "mixtral", num_local_experts=4, initializer_range=1e-4)
    assert "host" not in routes.backends("experts")

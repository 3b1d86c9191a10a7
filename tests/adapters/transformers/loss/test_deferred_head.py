"""Which models' losses are fused, and what the report says of the others."""

import copy
import inspect

import peft
import pytest
import torch
import transformers
from torch import nn

import rocm_accel
from tests.adapters.transformers.loss.support import (
    BACKEND,
    before_and_after,
    enable,
    labelled,
    loss_and_gradients,
    tiny,
)
from tests.adapters.transformers.models import VOCABULARY
from tests.support import assert_near, needs_bias_by_position

TOLERANCE = 1e-5
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "cohere": {"logit_scale": 0.0625},
    "granite": {"logits_scaling": 8.0},
    "phi": {},
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 16, "initializer_range": 1.0},
    "qwen3_moe": {
        **{"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
        **{"output_router_logits": True, "router_aux_loss_coef": 0.5},
    },
    # Its loss is a CrossEntropyLoss of its own, on all the positions.
    "bert": {},
}


def assert_as_stock(model, inputs):
    stock, ours = before_and_after(lambda: loss_and_gradients(model, inputs))
    assert_near(ours, stock, TOLERANCE)


@pytest.mark.parametrize("model_type", MODELS)
def test_the_loss_is_fused_and_no_logits_are_computed(model_type, device, routes, products):
    model = tiny(model_type, device, **MODELS[model_type])
    if (bias := model.get_output_embeddings().bias) is not None:
        nn.init.normal_(bias)
    assert_as_stock(model, labelled(device))
    assert routes.calls("loss") == {BACKEND: 1}
    assert not products


@pytest.mark.parametrize("form", ["count", "count as a tensor", "shifted", "ignore_index", "last positions"])
def test_arguments_of_the_loss(form, device, routes, products):
    inputs = labelled(device)
    labels = inputs["labels"]
    inputs |= {
        "count": {"num_items_in_batch": 37},
        "count as a tensor": {"num_items_in_batch": torch.tensor(37, device=device)},
        "shifted": {"shift_labels": labels.flip(0)},
        "ignore_index": {"labels": labels.clamp(min=5), "ignore_index": 5},
        "last positions": {"labels": labels[:, -6:], "logits_to_keep": 6},
    }[form]
    assert_as_stock(tiny(device=device), inputs)
    assert routes.calls("loss") == {BACKEND: 1}
    assert not products


@pytest.mark.usefixtures("as_host_code")
def test_a_model_that_shifts_and_picks_the_logits_itself(device, routes, products):
    def loss_of_our_own(logits, labels, **_):
        keep = labels[:, 1:] != -100
        return nn.CrossEntropyLoss()(logits.float()[..., :-1, :][keep].contiguous(), labels[:, 1:][keep])

    model = tiny(device=device)
    model.__class__ = type("Own", (type(model),), {"loss_function": staticmethod(loss_of_our_own)})
    assert_as_stock(model, labelled(device))
    assert routes.calls("loss") == {BACKEND: 1}
    assert not products


def _edit_a_view(logits):
    logits.view(-1, VOCABULARY)[::2].mul_(2)
    return logits


def _edit_after_a_copy(logits):
    doubled = logits * 2
    logits[..., :5] = -3
    return doubled + logits


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x: x + x.roll(1, -1), "go through roll"),
        (lambda x: x.tanh().tanh(), "go through tanh"),
        (lambda x: x * torch.arange(VOCABULARY, device=x.device), "go through mul"),
        (_edit_a_view, "go through mul_"),
        (_edit_after_a_copy, "go through __setitem__"),
        (lambda x: x.detach().requires_grad_(), "go through requires_grad_"),
    ],
)
@pytest.mark.usefixtures("as_host_code")
def test_an_unknown_step_after_the_head_goes_to_the_host(step, cause, device, routes):
    model = tiny(device=device)
    stock_loss = model.loss_function
    loss = staticmethod(lambda logits, **arguments: stock_loss(step(logits), **arguments))
    model.__class__ = type("Odd", (type(model),), {"loss_function": loss})
    assert_as_stock(model, labelled(device))
    assert routes.calls("loss") == {"host": 1}
    assert f"Odd: its logits {cause}" in routes.reasons("loss")


def _empty_outside_its_hooks(model):
    """As ZeRO-3 keeps a head."""
    weight = model.lm_head.weight
    values = weight.detach().clone()

    def fill(*_):
        weight.data = values

    def empty(*_):
        weight.data = values[:0]

    model.lm_head.register_forward_pre_hook(fill)
    model.lm_head.register_forward_hook(empty)
    model.lm_head.register_full_backward_pre_hook(fill)
    return model


def _hooked(model):
    model.lm_head.register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def _lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))


def _with_a_loss_function(model):
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_hooked, "its head has a hook"),
        (_empty_outside_its_hooks, "its head has a hook"),
        (lambda model: _lora(model, target_modules=["lm_head"]), "its head has a LoRA adapter, and lora is"),
        (_with_a_loss_function, "its loss function is owned by tests"),
    ],
)
def test_a_wrapped_or_hooked_head_goes_to_the_host(change, cause, device, routes):
    assert_as_stock(change(tiny(device=device)), labelled(device))
    assert routes.calls("loss") == {"host": 1}
    assert f"LlamaForCausalLM: {cause}" in routes.reasons("loss")


def test_lora_on_the_layers_keeps_the_loss_fused(device, routes, products):
    model = _lora(tiny(device=device), task_type="CAUSAL_LM")
    assert_as_stock(model, labelled(device))
    with model.disable_adapter(), torch.no_grad():
        stock, ours = before_and_after(lambda: [model(**labelled(device)).loss])
    assert_near(ours, stock, TOLERANCE)
    assert routes.calls("loss") == {BACKEND: 2}
    assert not products


@needs_bias_by_position
def test_a_bias_for_each_position_goes_to_the_host(device, routes):
    model, inputs = tiny(device=device), labelled(device)
    model.lm_head.bias = nn.Parameter(torch.randn(inputs["labels"].shape[1], VOCABULARY, device=device))
    assert_as_stock(model, inputs)
    assert routes.calls("loss") == {"host": 1}


def test_a_tuple_holds_plain_logits(device, routes):
    model = tiny(device=device)
    stock, ours = before_and_after(lambda: model(**labelled(device), return_dict=False)[1])
    assert type(ours) is torch.Tensor
    assert torch.equal(ours, stock)
    assert "return_dict=False" in routes.reasons("loss")


def test_a_hook_that_calls_or_copies_the_head_sees_nothing_of_ours(device, routes):
    model, seen = tiny(device=device), []

    def lens(_, args):
        seen.append((type(model.lm_head(args[0])), set(vars(copy.deepcopy(model.lm_head)))))

    model.model.norm.register_forward_pre_hook(lens)
    assert_as_stock(model, labelled(device))
    assert seen[0] == seen[1]
    assert routes.calls("loss") == {BACKEND: 1}
    assert nn.Linear.forward.__code__.co_filename == inspect.getfile(nn.Linear)


def test_strict_raises_though_no_back_end_is_named(device):
    model = _hooked(tiny(device=device))
    enable(strict=True, loss=None)
    with pytest.raises(RuntimeError, match="its head has a hook"):
        model(**labelled(device))


def test_calls_without_labels_and_classifiers_are_not_touched(device, routes):
    model, inputs = tiny(device=device), labelled(device)
    classifier = transformers.AutoModelForTokenClassification.from_config(model.config).to(device)
    enable()
    assert type(model(inputs["input_ids"]).logits) is torch.Tensor
    assert type(classifier(inputs["input_ids"], labels=inputs["input_ids"] % 2).logits) is torch.Tensor
    assert routes.calls("loss") == {}


def test_the_model_is_as_it_was_after_a_call_that_raises_and_after_disable(device):
    model, inputs = tiny(device=device), labelled(device)
    forward, signature, state = (
        type(model).forward,
        inspect.signature(model.forward),
        set(vars(model.lm_head)),
    )
    enable()
    assert inspect.signature(model.forward) == signature
    with pytest.raises(IndexError, match="labels holds 64"):
        model(**inputs | {"labels": torch.full_like(inputs["labels"], VOCABULARY)})
    assert set(vars(model.lm_head)) == state
    copy.deepcopy(model)
    rocm_accel.disable()
    assert type(model).forward is forward


def test_a_cpu_model_is_left_alone_by_default(routes):
    enable(anywhere=False)
    assert type(tiny()(**labelled()).logits) is torch.Tensor
    assert "LlamaForCausalLM: cpu is not an AMD GPU" in routes.reasons("loss")

"""A graph holds addresses and options. No change of the model may leave it running on old ones."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
import transformers.masking_utils
from transformers.models.llama import modeling_llama

import rocm_accel
from rocm_accel.adapters.transformers.decode.step_graph import StepGraph
from tests.adapters.transformers.decode.support import (
    NEW,
    assert_same,
    at_step,
    compare,
    generate,
    prompts,
    replayed,
)
from tests.adapters.transformers.models import VOCABULARY, build

pytestmark = pytest.mark.once


def _up(model):
    return model.model.layers[1].mlp.up_proj


def _scale_in_place(model):
    _up(model).weight.data.mul_(2)


def _replace_data(model):
    _up(model).weight.data = _up(model).weight.data * 2


def _replace_weight(model):
    _up(model).weight = torch.nn.Parameter(_up(model).weight * 2)


def _transpose_weight(model):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T


def _replace_buffer(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 3


def _swap_layers(model):
    layers = model.model.layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp


def _replace_layer(model):
    model.model.layers[1] = copy.deepcopy(model.model.layers[1])
    _scale_in_place(model)


def _set_attribute(model):
    model.model.layers[0].self_attn.scaling = 1.0


def _change_class(model):
    model.model.layers[0].mlp.act_fn.__class__ = torch.nn.Tanh


def _add_hook(model):
    _up(model).register_forward_hook(lambda module, inputs, output: output * 2)


CHANGES = [
    *(_scale_in_place, _replace_data, _replace_weight, _transpose_weight, _replace_buffer),
    *(_swap_layers, _replace_layer, _set_attribute, _change_class, _add_hook),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls(change, device, graphs):
    def run():
        generate(model := build("llama", device).eval(), prompts(device))
        change(model)
        return generate(model, prompts(device))

    assert replayed(compare(run)) >= (1 if change is _add_hook else 2) * (NEW - 4)
    assert len(graphs) == (2 if change in (_scale_in_place, _add_hook) else 4)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps(change, device):
    def run():
        model = build("llama", device).eval()
        return generate(model, prompts(device), logits_processor=at_step(4, lambda: change(model)))

    assert replayed(compare(run)) >= (2 if change is _add_hook else 8)


@pytest.mark.parametrize("where", ["streamer", "prefix_allowed_tokens_fn", "stopping_criteria", "subclass"])
def test_a_change_from_any_other_code_in_the_loop(where, device):
    def run():
        model, calls = build("llama", device).eval(), itertools.count()

        def change(result):
            if next(calls) == 4:
                _replace_weight(model)
            return result

        class Changing(type(model)):
            def _update_model_kwargs_for_generation(self, *args, **kwargs):
                return change(super()._update_model_kwargs_for_generation(*args, **kwargs))

        options = {
            "streamer": SimpleNamespace(put=change, end=lambda: None),
            "prefix_allowed_tokens_fn": lambda row, tokens: change(list(range(VOCABULARY))),
            "stopping_criteria": [lambda tokens, scores: change(tokens[:, 0] < 0)],
        }
        if where == "subclass":
            model.__class__ = Changing
        return generate(model, prompts(device, rows=1), **{x: y for x, y in options.items() if x == where})

    assert replayed(compare(run)) >= 8


def test_a_change_from_outside_the_loop_is_seen_at_the_next_step(llama, device, routes, monkeypatch):
    accept = StepGraph.accept

    def as_another_thread_might(self, call, position):
        if replayed(routes) == 1:
            _add_hook(llama)
        return accept(self, call, position)

    monkeypatch.setattr(StepGraph, "accept", as_another_thread_might)
    rocm_accel.enable(anywhere=True)
    generate(llama, prompts(device, length=2))
    assert routes.calls("decode") == {"graph": 1, "host": NEW - 2}


def test_a_function_that_is_redefined_between_two_steps(llama, device):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            change = at_step(4, lambda: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x))
            return generate(llama, prompts(device), logits_processor=change)

    assert replayed(compare(run)) == 2


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (torch.nn.functional, "scaled_dot_product_attention", lambda f: lambda *x, **y: 2 * f(*x, **y)),
        (transformers.masking_utils, "sliding_window_overlay", lambda f: lambda window: f(window - 2)),
    ],
)
def test_a_patch_of_the_code_that_all_models_share(device, owner, name, change):
    def run():
        generate(model := build("mistral", device).eval(), prompts(device))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, change(getattr(owner, name)))
            return generate(model, prompts(device))

    routes = compare(run)
    assert replayed(routes) == NEW - 4
    assert "code that is not stock" in routes.reasons("decode")


def test_a_tensor_of_integers_that_the_step_reads_from_an_attribute(device, graphs):
    def run():
        model = build("llama", device, attn_implementation="eager").eval()
        for scale in (1, 2):
            # The old one lives on, so the new one has another address.
            scales.append(torch.tensor(scale, device=device))
            model.model.rotary_emb.attention_scaling = scales[-1]
            output = generate(model, prompts(device), max_new_tokens=6)
        return output

    scales = []
    assert (replayed(compare(run)), len(graphs)) == (6, 2)


def test_autocast_sees_weights_that_are_updated_in_place(device):
    def run():
        model = build("llama", device).eval()
        for _ in range(2):
            with torch.autocast(device.type, torch.float16):
                output = generate(model, prompts(device, rows=1), max_new_tokens=6)
            _scale_in_place(model)
        return output

    assert replayed(compare(run, tolerance=1e-2)) == 3 + 5


def test_adapters_that_are_switched_disabled_scaled_and_merged(device, routes, graphs):
    peft = pytest.importorskip("peft")

    def outputs():
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1)
        model = peft.get_peft_model(build("llama", device), copy.copy(config))
        model.add_adapter("other", config)
        model.eval()
        for step in ("default", "other", "disabled", "default", "scaled", "merged", "unloaded"):
            if step == "scaled":
                _up(model.base_model.model).scaling["default"] = 5.0
            elif step == "merged":
                model.merge_adapter()
            elif step == "unloaded":
                model = model.unload()
            elif step != "disabled":
                model.set_adapter(step)
            with model.disable_adapter() if step == "disabled" else torch.no_grad():
                yield generate(model, prompts(device), max_new_tokens=7)

    stock = list(outputs())
    rocm_accel.enable(anywhere=True)
    for ours, wanted in zip(outputs(), stock, strict=True):
        assert_same(ours, wanted)
        assert replayed(routes) >= 4
        routes.reset()
    assert len(graphs) == 6

"""Calls and batches whose padding stays."""

import pytest
import torch
import transformers

from tests.adapters.transformers.models import build, generate
from tests.adapters.transformers.unpad.support import compare, enable, padded
from tests.support import assert_near


def test_a_layer_hook_sees_stocks_shapes_until_it_is_removed():
    model, shapes = build("llama"), []
    handle = model.model.layers[1].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    compare(model, padded(), stays="a hook on LlamaDecoderLayer")
    assert shapes == [(3, 14, 64)] * 2
    handle.remove()
    compare(model, padded())


def test_only_a_hook_on_the_model_itself_lets_the_padding_go():
    model, shapes = build("llama"), []
    model.register_forward_hook(lambda _, args, output: shapes.append(output.logits.shape))
    compare(model, padded())
    assert shapes == [(3, 14, 64)] * 2
    model.lm_head.register_forward_hook(lambda _, args, output: output - output.mean(1, keepdim=True))
    compare(model, padded(), stays="a hook on Linear")


def test_a_checkpoint_function_of_the_users():
    model = build("llama")
    model._set_gradient_checkpointing(True, lambda layer, x, *rest: layer(x - x.mean(1, keepdim=True), *rest))
    compare(model, padded(), stays="the checkpoint function")


def test_a_replaced_forward():
    model = build("llama")
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: type(mlp).forward(mlp, x)
    compare(model, padded(), stays="the replaced forward of a LlamaMLP")


@pytest.mark.parametrize("form", ["right", "left"])
def test_labels_on_the_padding(form):
    inputs = padded(form)
    compare(build("llama"), {**inputs, "labels": inputs["input_ids"]}, stays="from a padded position")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda mask: mask[0, 4].zero_(), "padding between its tokens"),
        (lambda mask: mask.fill_(1), "no padding to remove"),
    ],
)
def test_masks(edit, reason):
    inputs = padded()
    edit(inputs["attention_mask"])
    compare(build("llama"), inputs, stays=reason)


def test_attention_that_is_the_hosts_until_the_remedy_is_followed():
    model = build("llama")
    compare(model, padded(), stays='leave out attention="host"', settings={"attention": "host"})
    compare(model, padded())
    model = build("llama", attn_implementation="eager")
    compare(model, padded(), stays='not routed, or makes its own masks: attn_implementation="rocm_accel"')
    model.set_attn_implementation("rocm_accel")
    compare(model, padded())


@pytest.mark.parametrize("use_cache", [False, True])
def test_generation_reads_the_last_position(use_cache, routes):
    model, inputs = build("llama"), padded(labels=False)
    stock = generate(model, inputs, use_cache=use_cache)
    enable()
    assert_near(generate(model, inputs, use_cache=use_cache), stock, 2e-5)
    assert routes.backends("unpad") == {"host"}
    assert "it is generating" in routes.reasons("unpad")


def test_a_head_from_elsewhere_may_score_anything():
    class Scorer(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            logits = self.lm_head(self.model(input_ids, attention_mask)[0])
            return transformers.modeling_outputs.CausalLMOutput(logits.square().mean(), logits)

    compare(Scorer(build("llama").config), padded(), stays="called by Scorer.forward")


def test_a_replica_of_data_parallel(routes):
    replica = build("llama")._replicate_for_data_parallel()
    enable()
    replica(**padded())
    assert "DataParallel" in routes.reasons("unpad")


def test_a_compiled_model_has_no_graph_break(routes):
    model, inputs = build("llama", num_hidden_layers=1), padded(labels=False)
    stock = model(**inputs).logits.detach()
    enable(attention="host")
    ours = torch.compile(model, backend="eager", fullgraph=True)(**inputs).logits.detach()
    assert_near([ours], [stock], 2e-5)
    assert "torch.compile" in routes.reasons("unpad")

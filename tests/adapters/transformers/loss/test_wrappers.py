"""Beside other libraries' fused heads, and under the compiler."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F

import rocm_accel
from tests.adapters.transformers.loss.support import BACKEND, enable, labelled, loss_and_gradients, tiny
from tests.adapters.transformers.models import IS_V5
from tests.support import assert_near

NOTE = "LlamaForCausalLM.forward is owned by {}, and a loss that it computes itself is left alone"


def notes():
    return rocm_accel.report().to_dict()["hosts"]["transformers"]["notes"]


def test_a_fused_head_on_one_instance_is_left_alone(device, routes):
    """As ``add_fused_lm_head`` of TRL 1.16 installs its own."""
    model, inputs = tiny(device=device), labelled(device)

    @functools.wraps(type(model).forward)
    def fused_forward(self, input_ids, labels):
        hidden = self.base_model(input_ids).last_hidden_state
        return F.cross_entropy(F.linear(hidden, self.get_output_embeddings().weight).mT, labels)

    model.forward = types.MethodType(fused_forward, model)
    stock = model(inputs["input_ids"], inputs["labels"])
    enable()
    assert torch.equal(model(inputs["input_ids"], inputs["labels"]), stock)
    assert routes.calls("loss") == {}
    assert NOTE.format("tests") in notes()


@pytest.mark.parametrize("is_first", [True, False])
def test_ligers_forward_is_left_alone_in_either_order(is_first, device, routes, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers.model.llama")
    model = tiny(device=device)
    calls = []
    monkeypatch.setattr(
        liger, "lce_maybe_trainable_lm_head", lambda *_, **__: calls.append(1) or torch.ones(())
    )
    monkeypatch.setattr(type(model), "forward", liger.lce_forward if is_first else type(model).forward)
    enable()
    type(model).forward = liger.lce_forward
    model.train()(**labelled(device))
    assert calls == [1]
    assert routes.calls("loss") == {}
    assert NOTE.format("liger_kernel") in notes()


def test_a_foreign_forward_without_labels_is_not_noted(device, monkeypatch):
    monkeypatch.setattr(type(tiny(device=device).model), "forward", lambda self, input_ids: None)
    enable()
    assert not [note for note in notes() if "a loss" in note]


@pytest.mark.skipif(not IS_V5, reason="the kernels library of transformers 4 has no such decorator")
def test_the_hub_s_decorator_keeps_the_loss_fused(device, routes, monkeypatch):
    """transformers puts it on some of its own models."""
    kernels = pytest.importorskip("kernels")
    model = tiny(device=device)
    for name in ("__init__", "forward"):
        monkeypatch.setattr(type(model), name, getattr(type(model), name))
    kernels.use_kernelized_func()(type(model))
    enable()
    model.train()(**labelled(device))
    assert routes.calls("loss") == {BACKEND: 1}
    assert NOTE.format("kernels") not in notes()


@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_traces_stocks_code_without_a_graph_break(device, routes):
    model, inputs = tiny(device=device), labelled(device) | {"use_cache": False, "attention_mask": None}
    stock = loss_and_gradients(model, inputs)
    enable()
    assert_near(
        loss_and_gradients(torch.compile(model, fullgraph=True, backend="eager"), inputs), stock, 1e-5
    )
    assert routes.calls("loss") == {"host": 1}
    assert routes.reasons("loss").endswith("for each trace): LlamaForCausalLM")


@pytest.mark.usefixtures("fresh_compiler")
def test_compiling_the_layers_alone_keeps_the_loss_fused(device, routes, products):
    model, inputs = tiny(device=device), labelled(device) | {"use_cache": False}
    stock = loss_and_gradients(model, inputs)
    enable()
    model.model.layers[0].compile(fullgraph=True, backend="eager")
    assert_near(loss_and_gradients(model, inputs), stock, 1e-5)
    assert routes.calls("loss") == {BACKEND: 1}
    assert not products

"""Models and functions that look alike, and must not be treated alike."""

import sys
from types import ModuleType

import pytest
import torch
from transformers.models.phi3 import modeling_phi3

import rocm_accel
from rocm_accel import registry
from tests.adapters.transformers.models import batch, build, logits_and_gradients
from tests.support import ATTENTION, assert_near

FP32 = 1e-4


def test_four_rotations_in_one_process(device, routes, enable):
    def run():
        models = [build(name, device, head_dim=16) for name in ("llama", "glm4", "cohere", "gpt_oss")]
        return [x for model in models for x in logits_and_gradients(model, batch("left", device))]

    stock = run()
    enable(strict=True, rope="torch")
    assert_near(run(), stock, FP32)
    assert (routes.calls("rope"), routes.calls("attention")) == ({"torch": 8}, {ATTENTION: 8})


def test_strong_sinks_learn_as_with_eager_attention(device, routes, enable):
    def step():
        model = build("gpt_oss", device)
        sinks = [torch.nn.init.constant_(layer.self_attn.sinks, 2.0) for layer in model.model.layers]
        logits_and_gradients(model, batch("right", device))
        torch.optim.SGD(sinks, lr=0.1).step()
        assert all((sink != 2.0).all() for sink in sinks)
        return [x.detach() for x in (*sinks, model(**batch("right", device)).logits)]

    stock = step()
    enable(rope="torch")
    assert_near(step(), stock, FP32)
    assert routes.calls("attention") == {ATTENTION: 4}


def test_a_soft_cap_never_reaches_aiter(aiter, no_child_trial, routes):
    def run():
        model = build("gpt_oss", dtype=torch.bfloat16, head_dim=128)
        return model(**batch("left"), softcap=30.0).logits

    stock, machine = run(), aiter()
    rocm_accel.enable(**dict.fromkeys(registry.OPS, "host") | {"attention": "aiter"})
    assert torch.equal(run(), stock)
    assert (routes.calls("attention"), machine.builds()) == ({"host": 2}, [])
    assert "'softcap'" in routes.reasons("attention")


@pytest.mark.parametrize(("form", "backend"), [("plain", "host"), ("left", "aotriton")])
def test_on_an_amd_gpu_a_call_without_a_mask_has_nothing_to_gain(rocm, routes, least_keys, form, backend):
    least_keys(1)
    model = build("llama", dtype=torch.float16, initializer_range=0.05)
    stock = model(**batch(form)).logits.detach()
    rocm("2.13")
    rocm_accel.enable(rope="host", norm="host", glu="host", strict=True)
    assert_near([model(**batch(form)).logits.detach()], [stock], 2**-8)
    assert routes.calls("attention") == {backend: 2}


@pytest.mark.parametrize(
    ("extra", "given", "backend"),
    [
        ("", {}, "torch"),
        (", position_ids=None", {}, "torch"),
        (", position_ids=None", {"position_ids": torch.tensor([[2, 0, 1]])}, "host"),
        (", gain=1", {"gain": 2}, "host"),
    ],
)
def test_a_rope_function_whose_signature_has_drifted(routes, monkeypatch, extra, given, backend):
    rotated = "(x * cos[:, None] + rotate_half(x) * sin[:, None])" + " * gain" * ("gain" in extra)
    source = f"lambda q, k, cos, sin{extra}: tuple({rotated} for x in (q, k))"
    function = eval(compile(source, modeling_phi3.__file__, "eval"), vars(modeling_phi3))
    monkeypatch.setattr(modeling_phi3, "apply_rotary_pos_emb", function)
    inputs = *torch.randn(2, 1, 2, 3, 8), *torch.randn(2, 1, 3, 8)
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near(modeling_phi3.apply_rotary_pos_emb(*inputs, **given), function(*inputs, **given), 1e-6)
    assert routes.calls("rope") == {backend: 1}
    rocm_accel.disable()


@pytest.mark.parametrize("imported", ["before", "after", "under an earlier enable"])
def test_a_function_imported_by_name_is_routed_or_reported(routes, monkeypatch, imported):
    monkeypatch.setitem(sys.modules, "my_model", module := ModuleType("my_model"))
    if imported != "before":
        rocm_accel.enable(anywhere=True, rope="torch")
    exec("from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb", vars(module))
    if imported == "under an earlier enable":
        rocm_accel.disable()
    notes = rocm_accel.enable(anywhere=True, rope="torch").to_dict()["hosts"]["transformers"]["notes"]
    module.apply_rotary_pos_emb(*torch.randn(2, 1, 2, 3, 8), *torch.randn(2, 1, 3, 8))
    note = (
        "my_model imported modeling_phi3.apply_rotary_pos_emb before enable(), and its calls are not routed"
    )
    assert (routes.calls("rope"), note in notes) == (
        ({"torch": 1}, False) if imported == "after" else ({}, True)
    )

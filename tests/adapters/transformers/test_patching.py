"""When patches apply, what they leave to the host, and what they leave behind."""

import copy
import functools
import pickle
import types

import pytest
import torch
import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama
from transformers.models.phi3 import modeling_phi3

import rocm_accel
from tests.adapters.transformers.models import IS_V5, LENGTH, batch, build
from tests.support import assert_near, run_python


def enable(**options):
    return rocm_accel.enable(**{"anywhere": True, "rope": "torch", **options})


def logits(model, **options):
    return model(**{**batch("left"), **options}).logits.detach()


def status():
    return rocm_accel.report().to_dict()["hosts"]["transformers"]


def seams():
    return [
        ALL_ATTENTION_FUNCTIONS["sdpa"],
        ALL_MASK_ATTENTION_FUNCTIONS["sdpa"],
        ALL_MASK_ATTENTION_FUNCTIONS["eager"],
        modeling_gpt_oss.eager_attention_forward,
        modeling_phi3.apply_rotary_pos_emb,
        PreTrainedModel.get_correct_attn_implementation,
        PreTrainedModel.set_attn_implementation,
    ]


def test_enable_before_any_import():
    run_python("""
        import sys, rocm_accel
        state = lambda: rocm_accel.report().to_dict()["hosts"]["transformers"]["state"]
        assert state() == "off"
        rocm_accel.enable()
        rocm_accel.disable()
        rocm_accel.enable(anywhere=True, rope="torch", experts="host")
        assert state() == "waiting" and not {"torch", "transformers", "triton"} & set(sys.modules)
        from tests.adapters.transformers.models import batch, build
        build("gpt_oss")(**batch("left"))
        assert state() == "patched"
        routes = [(r["op"], r["backend"], r["calls"]) for r in rocm_accel.report().to_dict()["routes"]]
        assert routes == [("attention", "torch", 2), ("norm", "torch", 5), ("rope", "torch", 2)], routes
    """)


def test_enable_after_the_model_is_built(routes):
    model = build("llama")
    stock = logits(model)
    enable()
    enable(strict=True)
    assert_near([logits(model)], [stock], 1e-5)
    assert routes.calls("attention") == routes.calls("rope") == {"torch": 2}


def test_disable_restores_the_very_same_objects(routes):
    before = seams()
    enable()
    assert not set(seams()) & set(before)
    model = build("llama")
    rocm_accel.disable()
    assert seams() == before
    logits(model)
    assert not routes.calls("rope")


def test_only_amd_tensors_are_routed_by_default(routes):
    model = build("gpt_oss")
    stock = logits(model)
    rocm_accel.enable(strict=True)
    assert torch.equal(logits(build("gpt_oss")), stock)
    assert routes.calls("rope") == routes.calls("attention") == {"host": 2}
    assert routes.reasons("attention") == "cpu is not an AMD GPU; enable(anywhere=True) routes it too"


def test_meta_tensors_are_left_alone(routes):
    enable(strict=True)
    q = torch.empty(1, 2, 3, 8, device="meta")
    assert modeling_llama.apply_rotary_pos_emb(q, q, q[:, 0], q[:, 0])[0].is_meta
    assert routes.reasons("rope") == "meta tensors are never routed"


@pytest.mark.parametrize(("left", "taken"), [("rope", "attention"), ("attention", "rope")])
def test_one_op_can_be_left_alone(routes, left, taken):
    enable()
    enable(**{left: "host"})
    logits(build("llama", attn_implementation="rocm_accel"))
    assert (routes.calls(left), routes.calls(taken)) == ({}, {"torch": 2})


@pytest.mark.parametrize("choice", [None, "rocm_accel"])
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_model_outlives_us(routes, tmp_path, model_type, choice):
    stock = logits(build(model_type))
    enable()
    model = build(model_type, attn_implementation=choice)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, **({"attn_implementation": choice} if choice else {}))
    for routed in (model, copy.deepcopy(model), loaded):
        assert_near([logits(routed)], [stock], 1e-5)
    assert routes.calls("attention") == {"torch": 6}
    assert "rocm_accel" not in (tmp_path / "config.json").read_text()
    rocm_accel.disable()
    assert torch.equal(logits(model), stock)


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_pickle_has_no_trace_of_us(model_type):
    try:
        pickle.dumps(build(model_type))
    except (pickle.PicklingError, AttributeError):
        pytest.skip("this transformers cannot pickle the stock model")
    enable()
    model = build(model_type, attn_implementation="rocm_accel")
    expected, pickled = logits(model), pickle.dumps(model)
    assert b"rocm_accel" not in pickled
    assert_near([logits(pickle.loads(pickled))], [expected], 1e-5)
    rocm_accel.disable()
    assert_near([logits(pickle.loads(pickled))], [expected], 1e-5)


def test_our_name_in_a_composite_model(routes):
    text, vision = (
        build("llama").config.to_dict(),
        {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1},
    )
    config = transformers.LlavaConfig(
        text_config=text, vision_config={"model_type": "clip_vision_model", **vision}
    )
    enable()
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="rocm_accel")
    logits(model)
    assert routes.calls("attention") == {"torch": 2}
    assert b"rocm_accel" not in pickle.dumps(model.config)


def test_gpt_oss_loaded_before_enable_is_told_the_remedy(routes):
    model = build("gpt_oss")
    enable()
    stock = logits(model)
    assert 'model.set_attn_implementation("rocm_accel") routes it' in routes.reasons("attention")
    model.set_attn_implementation("rocm_accel")
    assert_near([logits(model)], [stock], 1e-5)
    assert routes.calls("attention") == {"host": 2, "torch": 2}
    model.set_attn_implementation("eager")
    logits(model)
    assert routes.calls("attention") == {"host": 4, "torch": 2}


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_explicit_eager_keeps_attention_but_not_rope(routes, model_type):
    enable(strict=True)
    logits(build(model_type, attn_implementation="eager"))
    assert routes.backends("attention") <= {"host"}
    assert routes.calls("rope") == {"torch": 2}
    assert "attention stays with the host in models that use 'eager'" in status()["notes"]


def test_an_explicit_flash_choice_is_untouched(routes, monkeypatch):
    calls = []

    def flash(module, query, key, value, attention_mask, **options):
        calls.append(attention_mask.ndim)
        return query.transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", flash)
    enable()
    model = build("llama")
    model.config._attn_implementation = "flash_attention_2"
    logits(model)
    assert (calls, routes.calls("attention"), routes.calls("rope")) == ([2, 2], {}, {"torch": 2})


def test_output_attentions_gets_the_host_s_weights(routes):
    stock = build("gpt_oss")(**batch("left"), output_attentions=True).attentions
    enable()
    ours = build("gpt_oss")(**batch("left"), output_attentions=True).attentions
    assert_near([x.detach() for x in ours], [x.detach() for x in stock], 1e-5)
    assert routes.calls("attention") == {"host": 2}
    assert routes.calls("rope") == {"torch": 2}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"brand_new": 1}, "the option 'brand_new'"),
        ({"s_aux": torch.ones(4)}, "the option 's_aux'"),
        ({"attention_mask": torch.rand(3, 1, LENGTH, LENGTH)}, "the mask is dense"),
    ],
)
def test_the_unknown_stays_with_the_host_or_raises(routes, options, reason):
    model = build("llama")
    stock = logits(model, **options)
    enable(rope="host")
    assert torch.equal(logits(model, **options), stock)
    assert reason in routes.reasons("attention")
    enable(strict=True)
    with pytest.raises(RuntimeError, match=reason):
        logits(model, **options)


def test_a_replaced_sdpa_is_not_bypassed(routes, monkeypatch):
    calls, sdpa = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda *a, **k: calls.append(1) or sdpa(*a, **k)
    )
    enable()
    logits(build("llama"))
    assert len(calls) == routes.calls("attention")["host"] == 2


def test_sdpa_s_own_switches_are_respected(routes):
    enable(strict=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        logits(build("llama"))
        assert routes.reasons("attention") == "SDPA has been told not to use flash attention"
        enable()
        logits(build("gpt_oss"))
    assert routes.calls("attention") == {"host": 4}
    assert "torch: torch's flash kernel is switched off" in routes.reasons("attention")


def test_we_go_in_front_of_a_hub_kernel_that_was_loaded_unasked(routes):
    model, calls = build("llama"), []
    layers = [layer for module in model.modules() for layer in getattr(module, "_kernel_funcs", {}).values()]
    if not layers or layers[0] is modeling_llama.apply_rotary_pos_emb:
        pytest.skip("this transformers loads Hub kernels only on request")
    for layer in layers:
        layer.forward = types.MethodType(lambda self, q, k, cos, sin: calls.append(1) or (q, k), layer)
    enable()
    logits(model)
    assert (routes.calls("rope"), calls) == ({"torch": 2}, [])
    rocm_accel.enable()
    logits(model)
    assert (routes.calls("rope"), calls) == ({"torch": 2, "host": 2}, [1, 1])


def foreign(original, calls):
    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        calls.append(1)
        return original(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("ours_first", [False, True])
def test_another_library_s_attention_patch_survives(routes, monkeypatch, ours_first):
    registry, calls = ALL_ATTENTION_FUNCTIONS._global_mapping, []
    monkeypatch.setitem(registry, "sdpa", registry["sdpa"])
    stock = logits(model := build("llama"))
    if ours_first:
        enable()
    registry["sdpa"] = theirs = foreign(registry["sdpa"], calls)
    enable()
    assert_near([logits(model)], [stock], 1e-5)
    assert "the 'sdpa' entry is owned by tests, and left alone" in status()["notes"]
    rocm_accel.disable()
    assert torch.equal(logits(model), stock)
    assert (registry["sdpa"], len(calls)) == (theirs, 4)
    assert routes.calls("attention") == ({"torch": 2} if ours_first else {})


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.skipif(not IS_V5, reason="Liger needs transformers 5")
def test_liger_is_left_alone(monkeypatch, ours_first):
    liger = pytest.importorskip("liger_kernel.transformers")
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)
    if ours_first:
        enable()
    liger.apply_liger_kernel_to_llama(rms_norm=False, swiglu=False, fused_linear_cross_entropy=False)
    enable()
    assert "modeling_llama.apply_rotary_pos_emb is owned by liger_kernel, and left alone" in status()["notes"]
    assert modeling_llama.apply_rotary_pos_emb is liger.liger_rotary_pos_emb
    rocm_accel.disable()
    assert modeling_llama.apply_rotary_pos_emb is liger.liger_rotary_pos_emb


@pytest.mark.parametrize(
    ("version", "state"), [("4.56.2", "unsupported"), ("6.0.0", "unsupported"), ("4.57.0.dev0+x", "patched")]
)
def test_the_version_guard(monkeypatch, version, state):
    before = seams()
    monkeypatch.setattr("transformers.__version__", version)
    enable()
    assert (status()["state"], status()["version"]) == (state, version)
    assert (seams() == before) == (state == "unsupported")


def test_the_signature_guard(monkeypatch):
    fork = eval("lambda module, qkv, attention_mask: None", {"__name__": "transformers.fork"})
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", fork)
    before = seams()
    enable()
    assert status()["state"] == "unsupported"
    assert "takes (module, qkv, attention_mask)" in status()["reason"]
    assert seams() == before


def test_a_module_that_is_imported_before_the_core_costs_no_patch():
    run_python("""
        import rocm_accel
        rocm_accel.enable(unpad=True)
        import transformers.models.auto.modeling_auto, transformers.integrations.mxfp4
        from transformers import Cache, GenerationMixin, LlamaModel
        from rocm_accel.adapters.patching import is_in_force
        assert is_in_force(GenerationMixin._sample) and is_in_force(Cache.update)
    """)

"""The cases of the transformers adapter's tests, on a patched transformers."""

import contextlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch
import transformers
from transformers import masking_utils, modeling_utils
from transformers.integrations import aiter_attention, aiter_rope

from tests import real_aiter
from tests.adapters.transformers import models
from tests.adapters.transformers.models import DECODERS, ENCODERS, batch, build, logits_and_gradients
from tests.patches.patched.plugin import library_lent

with library_lent():
    from tests.adapters.transformers.test_models import FORMS, FP32
    from tests.support import Routes, assert_near


def stock():
    """The models' own RoPE. Their attention is their own unless "aiter" is named."""
    return mock.patch.dict(aiter_rope._router._backends, rope=())


def run(model_type, form, dtype, implementation=None):
    model = build(model_type, "cpu", torch.float16, implementation, initializer_range=0.08).to(dtype)
    logits, *gradients = logits_and_gradients(model, batch(form))
    return logits.double(), torch.cat([gradient.flatten() for gradient in gradients]).double()


def assert_as_accurate(ours, rival, exact):
    for actual, theirs, wanted in zip(ours, rival, exact, strict=True):
        assert (actual - wanted).norm() <= 2 * (theirs - wanted).norm()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model_type", [*DECODERS, *ENCODERS])
def test_outputs_and_gradients(model_type, form, aiter_calls):
    with stock():
        exact, rival = run(model_type, form, torch.float32), run(model_type, form, torch.float16)
    assert not aiter_calls()
    assert_as_accurate(run(model_type, form, torch.float16, "aiter"), rival, exact)
    calls = " ".join(aiter_calls())
    # A window over holes is declined, and each of Mistral's layers has one.
    assert ("backward" in calls) != ((model_type, form) == ("mistral", "holes"))
    # DeepSeek's pairs go in interleaved and come out as halves, which AITER lacks.
    assert ("_bwd_impl" in calls) != (model_type in ("bert", "deepseek_v3"))


@pytest.mark.parametrize("form", ["left", "packed"])
@pytest.mark.parametrize("model_type", ["llama", "phi3", "cohere", "glm", "gpt_oss"])
def test_rope_is_right_for_each_row(model_type, form, aiter_calls):
    with stock():
        exact = logits_and_gradients(build(model_type), batch(form))
    assert_near(logits_and_gradients(build(model_type), batch(form)), exact, FP32)
    assert aiter_calls() == ["rope_cached_2c_fwd_impl"] * 2 + ["rope_cached_2c_bwd_impl"] * 2


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss"])
def test_generate(model_type, cache, aiter_calls):
    def generate(dtype, implementation=None):
        model = build(model_type, "cpu", torch.float16, implementation).to(dtype)
        return models.generate(model, batch("left"), cache_implementation=cache)

    with stock():
        exact, rival = generate(torch.float32), generate(torch.float16)
    ours = generate(torch.float16, "aiter")
    assert torch.equal(ours[0], exact[0])
    assert_as_accurate(ours[1:], rival[1:], exact[1:])
    assert sum("forward" in name for name in aiter_calls()) >= 12


@pytest.mark.skipif(not real_aiter.FOLDER.is_dir(), reason="AITER_FOLDER does not name a real AITER")
def test_sinks_on_the_real_triton_kernels():
    def results(implementation):
        changes = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 2}
        model = build("gpt_oss", attn_implementation=implementation, **changes)
        return logits_and_gradients(model, batch("left"))

    with stock(), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(sys.modules))
        for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
            del sys.modules[name]
        sys.modules.update(real_aiter.stand_ins())
        triton = aiter_attention.AiterTritonAttention()
        stack.enter_context(mock.patch.dict(aiter_attention._router._backends, attention=(triton,)))
        backward = stack.enter_context(mock.patch.object(triton, "backward", wraps=triton.backward))
        assert_near(results("aiter"), results("eager"), FP32)
    assert backward.called


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("bounds", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_flash_attention_3_keeps_documents_apart_even_with_a_cache(model_type, bounds, dtype, aiter_calls):
    inputs = {name: tensor[:1] for name, tensor in batch("packed").items()}
    flash = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 5, 6, 14])) if bounds else {}
    model = build(model_type, "cpu", torch.float16, "flash_attention_3").to(dtype)
    ours = model(**inputs, **flash, use_cache=True).logits.detach()
    assert any("varlen" in name for name in aiter_calls()) == (dtype == torch.float16)
    with stock(), torch.no_grad():
        rival, exact = (
            build(model_type, "cpu", torch.float16).to(precision)(**inputs, use_cache=False).logits
            for precision in (torch.float16, torch.float64)
        )
    assert_as_accurate([ours], [rival], [exact])


def test_a_soft_cap_is_not_dropped(aiter_calls):
    model = build("gemma2", attn_implementation="eager", attn_logit_softcapping=0.5, head_dim=16).half()
    attention, (q, k, v) = model.model.layers[1].self_attn, torch.randn(3, 1, 2, 6, 16).half() * 3
    q, mask = q.repeat(1, 2, 1, 1), torch.full((6, 6), -torch.inf).triu(1).half()[None, None]
    options = {"scaling": 0.25, "softcap": 0.5}
    eager = sys.modules[type(attention).__module__].eager_attention_forward(
        attention, q, k, v, mask, **options
    )
    assert torch.equal(
        aiter_attention.aiter_attention_forward(attention, q, k, v, None, **options)[0], eager[0]
    )
    assert not aiter_calls()


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
@pytest.mark.parametrize(
    "name", ["flash_attention_2", "flash_attention_3", "kernels-community/aiter-flash-attn"]
)
def test_nobody_is_sent_to_the_hub(model_type, name):
    model = build(model_type)
    model.set_attn_implementation(name)
    assert model.config._attn_implementation == "aiter"


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_continuous_batching(model_type, monkeypatch):
    """It switches to flash attention 3 by itself."""
    from transformers.generation.continuous_batching import cache, continuous_api

    # Without psutil, 5.17 finds no memory on a CPU.
    monkeypatch.setattr(cache, "get_device_and_memory_breakdown", lambda: ("cpu", 2**30, 0, 0), False)

    def generate():
        model = build(model_type, "cpu", torch.float16).eval()
        outputs = model.generate_batch(
            [[3, 4, 5, 6, 7, 8, 9], [10, 11], [12, 13, 14]],
            transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(num_blocks=16, block_size=8, max_batch_tokens=8),
            progress_bar=False,
        )
        return sorted(output.generated_tokens for output in outputs.values())

    monkeypatch.setattr(continuous_api, "is_flash_attn_2_available", lambda **_: False)
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: False)
    expected = generate()
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: True)
    with mock.patch.object(
        aiter_attention, "leads_to_the_hub", wraps=aiter_attention.leads_to_the_hub
    ) as asked:
        assert generate() == expected
    asked.assert_any_call("flash_attention_3")
    assert [len(tokens) for tokens in expected] == [5] * 3


def test_what_cannot_work_is_an_error_when_the_model_loads(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match=r"runs on AITER on ROCm, but Bloom.* does not support it"):
        build("bloom", attn_implementation="flash_attention_3")
    monkeypatch.setattr(sys.modules["aiter"], "__path__", [str(tmp_path)])
    with pytest.raises(ImportError, match="aiter is an unrelated one"):
        build("llama", attn_implementation="flash_attention_3")
    with pytest.raises(RuntimeError, match=r"TRANSFORMERS_USE_AITER_ROPE is on, but .* unrelated"):
        aiter_rope.register(modeling_utils.PreTrainedModel)


def test_nothing_changes_on_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    fresh = importlib.util.module_from_spec(modeling_utils.__spec__)
    modeling_utils.__spec__.loader.exec_module(fresh)
    assert "aiter" not in fresh.ALL_ATTENTION_FUNCTIONS
    assert not hasattr(fresh.PreTrainedModel.post_init, "__wrapped__")
    assert "aiter" in masking_utils.ALL_MASK_ATTENTION_FUNCTIONS


def test_torch_compile_keeps_the_results():
    model, inputs = build("llama", attn_implementation="aiter", num_hidden_layers=1), batch("left")
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)(**inputs, use_cache=False).logits
        assert_near([compiled], [model(**inputs).logits], FP32)


@pytest.mark.parametrize("implementation", [None, "aiter"])
@pytest.mark.parametrize("model_type", ["llama", "phi3", "gpt_oss"])
def test_enable_and_disable(model_type, implementation, library, aiter_calls):
    with stock():
        exact, rival = run(model_type, "left", torch.float32), run(model_type, "left", torch.float16)
    routes = Routes()
    assert (
        library.enable(anywhere=True, rope="torch").to_dict()["hosts"]["transformers"]["state"] == "patched"
    )
    assert_as_accurate(run(model_type, "left", torch.float16, implementation), rival, exact)
    assert routes.calls("rope") == {"torch": 2}
    assert routes.calls("attention") == ({} if implementation else {"torch": 2})
    assert ("_flash_attn_varlen_backward" in aiter_calls()) == bool(implementation)
    library.disable()
    assert_as_accurate(run(model_type, "left", torch.float16, implementation), rival, exact)
    assert "rope_cached_2c_bwd_impl" in aiter_calls()


def test_a_model_first_built_under_enable_gets_aiter_once_that_is_off(library, aiter_calls):
    library.enable(anywhere=True, rope="torch")
    expected = logits_and_gradients(build("gpt_neox"), batch("left"))
    library.disable()
    aiter_calls()
    assert_near(logits_and_gradients(build("gpt_neox"), batch("left")), expected, FP32)
    assert len(aiter_calls()) == 4


def test_positions_that_repeat_without_restarting_are_one_document(aiter_calls):
    inputs = {"input_ids": torch.arange(1, 7)[None], "position_ids": torch.tensor([[0, 1, 1, 0, 3, 2]])}
    ours = build("llama", "cpu", torch.float16, "aiter")(**inputs).logits.detach()
    assert "_flash_attn_forward" in aiter_calls()
    with stock(), torch.no_grad():
        rival, exact = (
            build("llama", "cpu", torch.float16).to(dtype)(**inputs).logits
            for dtype in (torch.float16, torch.float64)
        )
    assert_as_accurate([ours], [rival], [exact])


def test_sinks_with_the_bounds_of_documents_and_a_cache(aiter_calls):
    tokens, lengths = batch("packed")["input_ids"][:1], [5, 1, 8]
    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 5, 6, 14]))
    model = build("gpt_oss", "cpu", torch.float16, "flash_attention_3")
    ours = model(tokens, position_ids=batch("packed")["position_ids"][:1], **bounds).logits.detach()
    assert "_flash_attn_varlen_forward" in aiter_calls()
    with stock(), torch.no_grad():
        stock_models = [build("gpt_oss", "cpu", torch.float16).to(x) for x in (torch.float16, torch.float32)]
        rival, exact = (
            torch.cat([m(part).logits for part in tokens.split(lengths, 1)], 1) for m in stock_models
        )
    assert_as_accurate([ours], [rival], [exact])

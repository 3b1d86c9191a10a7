"""The cases of the transformers adapter's tests, on a patched transformers."""

import contextlib
import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch
import transformers
from transformers import modeling_utils
from transformers.integrations import aiter_flash_attention, aiter_rotary, hub_kernels
from transformers.integrations.aiter_flash_attention import aiter_attention_forward, aiter_mask
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests import formulas
from tests.adapters.transformers import models
from tests.adapters.transformers.models import DECODERS, ENCODERS, batch, build, logits_and_gradients
from tests.doubles import kernel_math
from tests.doubles.aiter_machine import ROUNDS, TRUNCATES
from tests.patches.patched.plugin import library_lent

with library_lent():
    from tests import known_faults
    from tests.adapters.transformers.test_models import FORMS, FP32
    from tests.support import Routes, assert_near, results_and_gradients


def stock():
    """The models' own RoPE. Their attention is their own unless "aiter" is named."""
    return mock.patch.object(aiter_rotary, "_can_use_aiter", return_value=False)


def run(model_type, form, dtype, implementation=None):
    model = build(model_type, "cpu", torch.float16, implementation, initializer_range=0.08).to(dtype)
    logits, *gradients = logits_and_gradients(model, batch(form))
    return logits.double(), torch.cat([gradient.flatten() for gradient in gradients]).double()


def assert_as_accurate(ours, rival, exact):
    for actual, theirs, wanted in zip(ours, rival, exact, strict=True):
        assert (actual - wanted).norm() <= 2 * (theirs - wanted).norm()


def count(word, calls):
    return sum(word in name for name in calls)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model_type", [*DECODERS, *ENCODERS])
def test_outputs_and_gradients(model_type, form, aiter_calls):
    with stock():
        exact, rival = run(model_type, form, torch.float32), run(model_type, form, torch.float16)
    assert not aiter_calls()
    assert_as_accurate(run(model_type, form, torch.float16, "aiter"), rival, exact)
    # DeepSeek's keys and values have unequal head sizes.
    is_served = form != "holes" and model_type != "deepseek_v3"
    assert bool(count("varlen_bwd", aiter_calls())) == is_served


@pytest.mark.parametrize("form", ["plain", "left", "packed"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "phi3", "cohere", "gpt_oss"])
def test_rope_is_right_for_each_row(model_type, form, aiter_calls):
    with stock():
        exact = logits_and_gradients(build(model_type), batch(form))
    assert_near(logits_and_gradients(build(model_type), batch(form)), exact, FP32)
    both_passes = ["rope_cached_2c_fwd_impl"] * 2 + ["rope_cached_2c_bwd_impl"] * 2
    assert aiter_calls() == (both_passes if model_type in ("llama", "qwen3") else [])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("model_type", ["mistral", "gpt_oss"])
def test_generate(model_type, cache, mode, aiter_calls):
    def generate(dtype, implementation=None):
        model = build(model_type, "cpu", torch.float16, implementation).to(dtype)
        with mode():
            return models.generate(model, batch("left"), cache_implementation=cache)

    with stock():
        exact, rival = generate(torch.float32), generate(torch.float16)
    ours = generate(torch.float16, "aiter")
    assert torch.equal(ours[0], exact[0])
    assert_as_accurate(ours[1:], rival[1:], exact[1:])
    # Only the prompt is served, and in a static cache only by the layers with a window.
    assert count("varlen_fwd", aiter_calls()) == (1 if (model_type, cache) == ("gpt_oss", "static") else 2)


def attend(function, mask, batch_size=2, dtype=torch.float16, head_dim=16):
    module = torch.nn.Module()
    module.num_key_value_groups = 2
    torch.manual_seed(0)
    inputs = [torch.randn(batch_size, heads, 8, head_dim).to(dtype) for heads in (4, 2, 2)]
    precision = dtype if function is aiter_attention_forward else torch.float64
    return results_and_gradients(lambda *qkv: function(module, *qkv, mask)[0], inputs, precision)


def assert_like_sdpa(mask, dtype=torch.float16, **options):
    ours, exact = (
        attend(f, mask, dtype=dtype, **options) for f in (aiter_attention_forward, sdpa_attention_forward)
    )
    assert_near(ours, exact, 2 * torch.finfo(dtype).eps)


def test_random_masks(aiter_calls):
    generator, keys, served = torch.Generator().manual_seed(0), torch.arange(8), 0
    for number in range(150):
        documents = (torch.rand(2, 8, generator=generator) < 0.2).cumsum(-1)
        start, stop, window, *flipped = torch.randint(8, (5,), generator=generator).tolist()
        mask = (documents[:, :, None] == documents[:, None]) & (keys > keys[:, None] - 1 - 2 * window)
        mask &= (keys <= keys[:, None]) | (number % 3 == 0)
        mask[0] &= (keys >= start - 4) & (keys < stop + 4)
        mask[1, flipped[0], flipped[1]] ^= number % 2 == 0
        assert_like_sdpa(mask[:, None])
        served += bool(aiter_calls())
    assert 50 < served < 150


@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_assembly_kernels(head_dim, aiter_calls):
    assert_like_sdpa(None, torch.bfloat16, head_dim=head_dim)
    assert aiter_calls()[1] == "fmha_v3_varlen_bwd"


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_an_edit_of_the_mask_is_seen(mode, aiter_calls):
    with mode():
        mask = aiter_mask(batch_size=1, q_length=8, kv_length=8, allow_is_causal_skip=False)
        aiter_attention_forward(None, *torch.randn(3, 1, 2, 8, 16).half(), mask)
        mask[..., 4:, :4] = False
    assert_like_sdpa(mask, batch_size=1)
    assert count("varlen", aiter_calls()) == 3


@pytest.mark.parametrize(("chosen", "flag"), [(None, ROUNDS), ("2", TRUNCATES)])
def test_its_builds_round_to_bf16_unless_the_user_chose(chosen, flag):
    name = "CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT"
    with mock.patch.dict(os.environ):
        os.environ.pop(name, None)
        os.environ.update({name: chosen} if chosen else {})
        aiter_flash_attention._import_aiter.__wrapped__()
        for module in ("module_mha_varlen_fwd", "module_mha_varlen_bwd"):
            flags = sys.modules["aiter.jit.core"].get_args_of_build(module)["flags_extra_hip"]
            assert [it for it in flags if name in it] == [flag]


@known_faults.each(known_faults.AITER_ATTENTION)
def test_known_faults_of_attention(row, play_aiter, aiter_calls):
    case, module, options = row.case, torch.nn.Module(), {}
    module.num_key_value_groups, module.is_causal = case.heads[0] // case.heads[1], bool(case.options)
    if is_packed := isinstance(case.queries, tuple):
        options["cu_seq_lens_q"] = torch.tensor(case.queries)

    def attend(*qkv):
        q, k, v = (x[None].transpose(1, 2) if is_packed else x.transpose(1, 2) for x in qkv)
        seen = formulas.visible(q.shape[2], k.shape[2], **case.options).expand(len(q), 1, -1, -1)
        out, _ = aiter_attention_forward(
            module, q, k, v, seen if "window" in case.options else None, **options
        )
        return out[0] if is_packed else out

    play_aiter(*row.machine)
    row.check(attend)
    assert len(aiter_calls()) == 2 * ("transformers" in row.served_by)


@known_faults.each(known_faults.AITER_ROPE)
def test_known_faults_of_rope(row, play_aiter, aiter_calls):
    def rotate(x, angles):
        # The tables keep the gaps between their rows.
        cos, sin = (
            torch.empty_strided(angles.shape, angles.stride()).copy_(f(angles))
            for f in (torch.cos, torch.sin)
        )
        return apply_rotary_pos_emb(*[x.transpose(1, 2)] * 2, cos[None], sin[None])[0].transpose(1, 2)

    play_aiter(*row.machine)
    row.check(rotate)
    assert len(aiter_calls()) == 2 * ("transformers" in row.served_by)


@known_faults.each(known_faults.AITER_ATTENTION_SIZES)
def test_sizes_of_attention(row, play_aiter):
    play_aiter(*row.machine)
    x = row.tensor().transpose(1, 2)
    assert aiter_flash_attention._can_use_aiter(x, x, x) == ("transformers" in row.served_by)


@known_faults.each(known_faults.AITER_ROPE_SIZES)
def test_sizes_of_rope(row, play_aiter):
    play_aiter(*row.machine)
    x = row.tensor().transpose(1, 2)
    assert aiter_rotary._can_use_aiter(x, x, x[:, 0], x[:, 0]) == ("transformers" in row.served_by)


@pytest.mark.parametrize(("version", "is_taken"), known_faults.ROPE_PATCH_VERSIONS.items())
def test_the_versions_that_rope_takes(version, is_taken, play_aiter):
    play_aiter(version)
    if is_taken:
        assert aiter_rotary.with_aiter_rope(print) is not print
    else:
        with pytest.raises(RuntimeError, match=f"AITER {version} is outside the supported"):
            aiter_rotary.with_aiter_rope(print)


def test_autocast_with_checkpointing(aiter_calls, monkeypatch):
    # Autocast does not reach into a compiled kernel.
    for name in ("forward", "backward"):
        monkeypatch.setattr(
            kernel_math, name, torch.autocast("cpu", enabled=False)(getattr(kernel_math, name))
        )

    def results(implementation, enabled=True):
        model = build("llama", attn_implementation=implementation).train()
        model.gradient_checkpointing_enable()
        with torch.autocast("cpu", torch.float16, enabled):
            return logits_and_gradients(model, batch("right"))[:2]

    assert_as_accurate(results("aiter"), results("sdpa"), results("sdpa", enabled=False))
    assert count("varlen_bwd", aiter_calls()) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("bounds", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss"])
def test_documents_stay_apart_even_with_a_cache(model_type, bounds, dtype, aiter_calls):
    inputs = {name: tensor[:1] for name, tensor in batch("packed").items()}
    flash = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 5, 6, 14])) if bounds else {}
    model = build(model_type, "cpu", torch.float16, "aiter").to(dtype)
    ours = model(**inputs, **flash, use_cache=True).logits.detach()
    assert count("varlen", aiter_calls()) == 2 * (dtype == torch.float16)
    with stock(), torch.no_grad():
        rival, exact = (
            torch.cat([m(part).logits for part in inputs["input_ids"].split([5, 1, 8], 1)], 1)
            for m in (build(model_type, "cpu", torch.float16).to(x) for x in (torch.float16, torch.float32))
        )
    assert_as_accurate([ours], [rival], [exact])


@pytest.mark.parametrize(
    "extras",
    [
        {"position_ids": torch.tensor([[0, 1, 1, 0, 3, 2]])},
        {"position_ids": torch.arange(6)[None] % 3, "attention_mask": torch.ones(1, 1, 6, 6).tril().bool()},
    ],
    ids=["no restart", "the caller's mask"],
)
def test_positions_that_repeat_within_one_document(extras, aiter_calls):
    ours, rival, exact = (
        build("llama", "cpu", torch.float16, name).to(dtype)(torch.arange(1, 7)[None], **extras).logits
        for name, dtype in (("aiter", torch.float16), (None, torch.float16), (None, torch.float32))
    )
    assert_as_accurate([ours], [rival], [exact])
    assert count("varlen", aiter_calls()) == 2


def test_a_soft_cap_is_not_dropped(aiter_calls):
    attention = build("gemma3_text").model.layers[1].self_attn
    q, k, v = (torch.randn(1, heads, 6, 16).half() * 3 for heads in (4, 2, 2))
    mask, options = torch.full((1, 1, 6, 6), -torch.inf).triu(1).half(), {"scaling": 0.25, "softcap": 0.5}
    eager = sys.modules[type(attention).__module__].eager_attention_forward(
        attention, q, k, v, mask, **options
    )
    assert torch.equal(aiter_attention_forward(attention, q, k, v, None, **options)[0], eager[0])
    assert not aiter_calls()


@pytest.mark.parametrize("model_type", ["gemma2", "vaultgemma"])
def test_models_with_a_soft_cap_match_eager_attention(model_type):
    """Not SDPA, which drops the cap in 5.17."""
    inputs, changes = batch("left"), {"head_dim": 16, "attn_logit_softcapping": 0.5}
    ours, eager = (
        build(model_type, attn_implementation=name, **changes)(**inputs).logits for name in ("aiter", "eager")
    )
    assert_near([ours], [eager], FP32)


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text"])
def test_layers_that_keep_only_the_last_queries(model_type):
    changes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 16, "global_head_dim": 16}
    changes |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": 64}
    ours, eager = (
        build(model_type, attn_implementation=name, **changes)(**batch("plain"), logits_to_keep=3).logits
        for name in ("aiter", "eager")
    )
    assert_near([ours], [eager], FP32)


def test_flash_attention_3_falls_back_to_it(aiter_calls, monkeypatch):
    # 5.17 wants an older release of `kernels` than the newest does.
    monkeypatch.setattr(modeling_utils, "is_kernels_available", lambda: True)
    ours = run("llama", "left", torch.float16, "flash_attention_3")
    assert count("varlen_bwd", aiter_calls()) == 2
    assert all(map(torch.equal, ours, run("llama", "left", torch.float16, "aiter")))


@pytest.mark.skipif(
    "paged|sdpa" not in modeling_utils.ALL_ATTENTION_FUNCTIONS, reason="it switches to flash attention"
)
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma3_text", "gpt_oss"])
def test_continuous_batching(model_type, aiter_calls, monkeypatch):
    from transformers.generation.continuous_batching import cache, continuous_api

    # Without psutil, 5.17 finds no memory on a CPU.
    monkeypatch.setattr(cache, "get_device_and_memory_breakdown", lambda: ("cpu", 2**30, 0, 0))
    for name in ("is_flash_attn_2_available", "is_flash_attn_3_available"):
        monkeypatch.setattr(continuous_api, name, lambda **_: False)
    prompts = [[3, 4, 5, 6, 7, 8, 9], [10, 11], [12, 13, 14]]
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, block_size=8, max_batch_tokens=8)
    model = build(model_type, "cpu", torch.float16, "aiter").eval()
    outputs = model.generate_batch(prompts, config, batching, progress_bar=False)
    assert count("varlen_fwd", aiter_calls())
    model = build(model_type, "cpu", torch.float16).eval()
    expected = [model.generate(torch.tensor([prompt]), config)[0, -5:].tolist() for prompt in prompts]
    assert sorted(output.generated_tokens for output in outputs.values()) == sorted(expected)


def test_a_sparse_selection_is_not_dropped():
    with pytest.raises(ValueError, match="sparse attention"):
        aiter_attention_forward(None, *torch.randn(3, 1, 2, 8, 16).half(), None, indices=torch.zeros(1, 8, 2))


def test_an_unusable_aiter_is_an_error(unusable_aiter, monkeypatch):
    for module in (aiter_flash_attention, aiter_rotary):
        monkeypatch.setattr(module, "_import_aiter", module._import_aiter.__wrapped__)
    with pytest.raises(ImportError, match=f"needs AITER, .*({unusable_aiter})"):
        assert_like_sdpa(None)
    with pytest.raises(RuntimeError, match=f"TRANSFORMERS_USE_AITER_ROPE is on, but .*({unusable_aiter})"):
        aiter_rotary.with_aiter_rope(print)
    monkeypatch.delenv("TRANSFORMERS_USE_AITER_ROPE")
    assert aiter_rotary.with_aiter_rope(print) is print


def test_nothing_changes_on_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    for module in (aiter_flash_attention, aiter_rotary):
        monkeypatch.setitem(sys.modules, module.__name__, None)
    fresh = {
        module: importlib.util.module_from_spec(module.__spec__) for module in (hub_kernels, modeling_utils)
    }
    for module, copy in fresh.items():
        module.__spec__.loader.exec_module(copy)
    assert "aiter" not in fresh[modeling_utils].ALL_ATTENTION_FUNCTIONS
    assert "with_aiter_rope" not in vars(fresh[hub_kernels])


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_torch_compile_leaves_every_call_to_the_host(model_type, aiter_calls):
    model, inputs = build(model_type, "cpu", torch.float16, "aiter"), batch("left")
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)(**inputs, use_cache=False).logits
        assert not aiter_calls()
        with stock():
            assert torch.equal(
                compiled, build(model_type, "cpu", torch.float16)(**inputs, use_cache=False).logits
            )


@pytest.mark.parametrize("implementation", [None, "aiter"])
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_enable_and_disable(model_type, implementation, library, aiter_calls):
    with stock():
        exact, rival = run(model_type, "left", torch.float32), run(model_type, "left", torch.float16)
    routes = Routes()
    report = library.enable(anywhere=True, rope="torch", attention="torch")
    assert report.to_dict()["hosts"]["transformers"]["state"] == "patched"
    # The library runs each function once, to find out what it computes.
    run(model_type, "left", torch.float16, implementation)
    aiter_calls()
    assert_as_accurate(run(model_type, "left", torch.float16, implementation), rival, exact)
    assert routes.calls("rope") == {"torch": 4}
    assert routes.calls("attention") == ({} if implementation else {"torch": 4})
    calls = aiter_calls()
    assert (count("rope", calls), count("varlen_bwd", calls)) == (0, 2 * bool(implementation))
    library.disable()
    assert_as_accurate(run(model_type, "left", torch.float16, implementation), rival, exact)
    assert count("rope", aiter_calls()) == 4 * (model_type == "llama")

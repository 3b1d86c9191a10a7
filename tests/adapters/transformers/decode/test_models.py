"""The kinds of model whose steps are replayed, and those whose steps are not."""

import re

import pytest
import torch
import transformers
from transformers.models.mistral import modeling_mistral

import rocm_accel
from tests.adapters.transformers.decode.support import (
    CACHE,
    NEW,
    PROMPT,
    compare,
    generate,
    prompts,
    replayed,
)
from tests.adapters.transformers.models import HYBRIDS, IS_V5, VOCABULARY, build
from tests.support import ATTENTION, assert_as_accurate

needs_v5 = pytest.mark.skipif(not IS_V5, reason="from transformers 5")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize("model_type", ["qwen3", "mistral", "gemma3_text", "phi3", "deepseek_v3"])
def test_dense_models(model_type, device):
    model = build(model_type, device).eval()
    assert replayed(compare(lambda: generate(model, prompts(device), max_new_tokens=30))) == 25


@pytest.mark.parametrize(("backend", "runs_on"), [("triton", {"triton"}), ("torch", {"torch", "host"})])
@pytest.mark.once
def test_llama_4_is_replayed_also_if_its_experts_back_end_would_wait(device, backend, runs_on):
    sizes = {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 32, "num_hidden_layers": 1}
    model = build("llama4_text", device, **sizes).eval()
    routes = compare(lambda: generate(model, prompts(device)), experts=backend)
    assert (replayed(routes), routes.backends("experts")) == (NEW - 4, runs_on)


@pytest.mark.parametrize("attention", ["eager", "flash_attention_2"])
def test_other_implementations_of_attention(attention, device, routes):
    stock = generate(build("mistral", device).eval(), prompts(device))
    rocm_accel.enable(anywhere=True)
    ours = generate(build("mistral", device, attn_implementation=attention).eval(), prompts(device))
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-4, rtol=0)
    assert replayed(routes) == NEW - 4


@pytest.mark.once
@pytest.mark.parametrize("model_type", ["llama", pytest.param("gpt_oss", marks=needs_v5)])
def test_our_kernels_are_replayed_on_the_cache_as_it_lies(model_type, device, routes, own_attention):
    script = torch.randint(VOCABULARY, (2, PROMPT + 8, 1), device=device)
    options = {
        "max_new_tokens": 8,
        "logits_processor": [lambda x, y: y.scatter(1, script[:, x.shape[1]], 1e4)],
    }

    def logits(dtype):
        eager = (
            {"experts_implementation": "eager"} if dtype == torch.float64 and model_type == "gpt_oss" else {}
        )
        model = build(model_type, device, torch.float16, **eager).to(dtype).eval()
        return [torch.stack(generate(model, prompts(device, rows=2), **options).logits)]

    host, exact = logits(torch.float16), logits(torch.float64)
    rocm_accel.enable(anywhere=True, experts="triton")
    assert_as_accurate(logits(torch.float16), host, exact)
    assert replayed(routes) == 5
    assert routes.calls("attention")["triton"] >= 2 * 5


@needs_v5
def test_a_mixture_of_experts(device):
    model = build("qwen3_moe", device, **EXPERTS).eval()
    routes = compare(lambda: generate(model, prompts(device), max_new_tokens=6), experts="triton")
    assert (replayed(routes), routes.calls("experts")) == (3, {"triton": 12})


@needs_v5
def test_a_multimodal_model_after_its_prompt(device, graphs):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config=sizes | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        image_token_id=1,
        vision_start_token_id=2,
    )
    model = transformers.Qwen2VLForConditionalGeneration(config).to(device).eval()
    tokens = torch.tensor([[5, 2, 1, 1, 1, 1, 7, 8]], device=device)
    inputs = {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == 1).int(),
        "pixel_values": torch.randn(16, 24, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
    }
    routes = compare(lambda: [generate(model, inputs, suppress_tokens=[1, 2]) for _ in range(2)][1])
    assert (replayed(routes), len(graphs)) == ((NEW - 4) + (NEW - 1), 2)


@needs_v5
@pytest.mark.parametrize("model_type", ["gpt2", "opt"])
def test_a_model_that_reads_values_only_if_it_has_no_mask(model_type, device):
    model = build(model_type, device).eval()
    assert replayed(compare(lambda: generate(model, prompts(device, "plain")))) == NEW - 4


def test_a_model_that_accelerate_has_prepared(llama, device):
    accelerate = pytest.importorskip("accelerate")
    llama.forward = accelerate.utils.convert_outputs_to_fp32(
        torch.autocast(device.type, enabled=False)(llama.forward)
    )
    assert replayed(compare(lambda: generate(llama, prompts(device)))) == NEW - 4


def _hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * 2)


def _with_own_module(model):
    class Scale(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    model.model.norm = Scale()


def _with_own_forward(model):
    forward = model.forward
    model.lm_head.forward = lambda x: torch.nn.functional.linear(x, model.lm_head.weight) * bool(forward)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_hooked, "a replay would skip a hook on LlamaMLP"),
        (_with_own_module, "it runs code that is not stock"),
        (_with_own_forward, "replaced forward of Linear"),
    ],
)
def test_unknown_code_keeps_the_hosts_loop(llama, device, graphs, change, reason):
    change(llama)
    routes = compare(lambda: generate(llama, prompts(device)))
    assert (routes.calls("decode"), graphs) == ({"host": NEW - 1}, [])
    assert reason in routes.reasons("decode")


def test_a_branch_on_the_length_keeps_the_hosts_loop(device):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    options = {"rope_parameters": rope | {"rope_theta": 1e4}} if IS_V5 else {"rope_scaling": rope}
    routes = compare(
        lambda: generate(
            build("llama", device, max_position_embeddings=16, **options).eval(), prompts(device)
        )
    )
    assert replayed(routes) == 0
    assert "its step reads values from the GPU" in routes.reasons("decode")
    assert "dynamic_frequency_update" in routes.reasons("decode")


@needs_v5
def test_long_rope_keeps_the_hosts_loop(device):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 12}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors}
    routes = compare(lambda: generate(build("llama", device, rope_parameters=rope).eval(), prompts(device)))
    assert replayed(routes) == 0
    # Earlier versions choose the frequencies in Python, and later ones write them to a buffer.
    assert re.search("longrope_frequency_update|changes the model's own", routes.reasons("decode"))


@needs_v5
def test_flash_attention_with_sinks_keeps_the_hosts_loop(device, routes):
    stock = generate(build("gpt_oss", device).eval(), prompts(device))
    rocm_accel.enable(anywhere=True)
    ours = generate(build("gpt_oss", device, attn_implementation="flash_attention_2").eval(), prompts(device))
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-4, rtol=0)
    assert replayed(routes) == 0
    assert "flash attention with sinks" in routes.reasons("decode")


def test_strict_keeps_the_hosts_loop_where_a_replay_would_need_the_hosts_attention(llama, device):
    routes = compare(lambda: generate(llama, prompts(device)), strict=True, attention=ATTENTION)
    assert (replayed(routes), routes.backends("attention")) == (0, {ATTENTION})
    assert "rocm_accel is strict" in routes.reasons("decode")


@needs_v5
def test_attention_that_picks_keys_by_rank_keeps_the_hosts_loop(device):
    """Repeated tokens tie, and which of them wins depends on the number of slots."""
    model = build("doge", device, keep_window_size=8).eval()
    for layer in model.model.layers:
        layer.self_attn.A.data.normal_()
    routes = compare(lambda: generate(model, prompts(device), suppress_tokens=[*range(6, VOCABULARY)]))
    assert replayed(routes) == 0
    assert "picks keys by rank" in routes.reasons("decode")


def test_dropout_keeps_the_hosts_loop_and_its_random_numbers(device):
    model = build("llama", device, attn_implementation="eager", attention_dropout=0.3).train()
    routes = compare(lambda: generate(model, prompts(device)))
    assert replayed(routes) == 0
    assert "draws random numbers" in routes.reasons("decode")


def test_a_window_that_only_the_cache_enforces_is_found(device, monkeypatch):
    """The window ends after the capture, so the comparison with the host's step cannot show it."""
    monkeypatch.setattr(
        modeling_mistral, "create_sliding_window_causal_mask", modeling_mistral.create_causal_mask
    )
    model = build("mistral", device, sliding_window=12).eval()
    routes = compare(lambda: generate(model, prompts(device)))
    assert replayed(routes) == 0
    assert "does not mask" in routes.reasons("decode")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2, "eos_token_id": 2}, "assisted decoding"),
        ({"use_cache": False}, "without a cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "its cache is a StaticCache"),
        ({"output_attentions": True}, "attention weights"),
    ],
)
def test_other_ways_to_generate_stay_with_the_host_even_if_strict(device, routes, options, reason):
    model = build("llama", device, attn_implementation="eager").eval()
    stock = generate(model, prompts(device, rows=1), **options)
    rocm_accel.enable(anywhere=True, strict=True)
    assert torch.equal(generate(model, prompts(device, rows=1), **options).sequences, stock.sequences)
    assert routes.backends("decode") == {"host"}
    assert reason in routes.reasons("decode")


def test_a_cache_of_the_users_own_stays_with_the_host(llama, device):
    class Doubling(transformers.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, 2 * values, *args, **kwargs)

    routes = compare(lambda: generate(llama, prompts(device) | {CACHE: Doubling()}))
    assert replayed(routes) == 0
    assert "its cache is a Doubling" in routes.reasons("decode")


@pytest.mark.skipif(IS_V5, reason="from transformers 5, hybrids have the usual cache")
def test_a_hybrid_with_a_cache_of_its_own_stays_with_the_host(device, routes):
    model = build("qwen3_next", device, **HYBRIDS["qwen3_next"]).eval()
    stock = generate(model, prompts(device))
    rocm_accel.enable(anywhere=True)
    assert torch.equal(generate(model, prompts(device)).sequences, stock.sequences)
    assert replayed(routes) == 0
    assert "Qwen3NextDynamicCache" in routes.reasons("decode")

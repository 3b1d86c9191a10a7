"""Chunked attention, complex-number RoPE, and the image overlay of multimodal models."""

import pytest
import torch
import transformers

import rocm_accel
from tests.adapters.transformers.models import (
    DECODERS,
    LENGTH,
    VOCABULARY,
    batch,
    build,
    logits_and_gradients,
)
from tests.support import assert_near, routes_when_compiled

OPTIONS = {
    "llama4_text": {
        **{"attention_chunk_size": 4, "no_rope_layers": [1, 0], "head_dim": 16},
        **{"intermediate_size_mlp": 32, "moe_layers": []},
    },
    "deepseek_v2": DECODERS["deepseek_v3"],
}


@pytest.mark.parametrize("form", ["plain", "left", "right", "packed"])
@pytest.mark.parametrize(("model_type", "rotations"), [("llama4_text", 1), ("deepseek_v2", 2)])
def test_training(routes, model_type, rotations, form):
    model = build(model_type, **OPTIONS[model_type])
    stock = logits_and_gradients(model, batch(form))
    rocm_accel.enable(anywhere=True, attention="torch", rope="torch")
    assert_near(logits_and_gradients(model, batch(form)), stock, 1e-4)
    has_padded_chunks = model_type == "llama4_text" and form in ("left", "right")
    assert routes.calls("attention") == ({"torch": 1, "host": 1} if has_padded_chunks else {"torch": 2})
    assert routes.calls("rope") == {"torch": rotations}


def test_without_our_kernel_a_hole_in_a_chunk_stays_with_the_host(routes):
    model = build("llama4_text", **OPTIONS["llama4_text"])
    stock = logits_and_gradients(model, batch("holes"))
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near(logits_and_gradients(model, batch("holes")), stock, 1e-4)
    assert "Llama4TextAttention: only the triton back end takes chunks" in routes.reasons("attention")


@pytest.mark.parametrize(("image", "backend"), [(slice(0), "torch"), (slice(11, LENGTH), "host")])
@pytest.mark.parametrize("form", ["left", "packed"])
def test_without_our_kernel_only_an_empty_image_overlay_is_routed(routes, form, image, backend):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=build("gemma3_text").config.to_dict(),
        vision_config={**sizes, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    inputs = {**batch(form), "token_type_ids": torch.zeros(3, LENGTH, dtype=torch.long)}
    inputs["token_type_ids"][1, image] = 1
    stock = logits_and_gradients(model, inputs)
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near(logits_and_gradients(model, inputs), stock, 1e-4)
    assert routes.calls("attention") == {backend: 2}


@pytest.mark.parametrize("form", ["left", "packed"])
@routes_when_compiled
def test_chunks_under_the_compiler(routes, form):
    model = build("llama4_text", **OPTIONS["llama4_text"])
    stock = logits_and_gradients(model, batch(form))
    rocm_accel.enable(anywhere=True, attention="torch")
    torch.compiler.reset()
    assert_near(logits_and_gradients(torch.compile(model, backend="eager"), batch(form)), stock, 1e-4)
    assert routes.calls("attention") == ({"torch": 1, "host": 1} if form == "left" else {"torch": 2})

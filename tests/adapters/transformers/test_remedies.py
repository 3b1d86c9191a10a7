"""Each remedy in the report works when it is followed, and none is given where it would not."""

import pytest
import torch
import transformers

import rocm_accel
from tests.adapters.transformers.loss.support import labelled, tiny
from tests.adapters.transformers.models import IS_V5, LENGTH, batch, build

SWITCH = 'model.set_attn_implementation("rocm_accel")'
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def remedies(routes, op):
    known = rocm_accel.report().to_dict()["remedies"]
    return " ".join(known[reason] for reason in routes.reasons(op).splitlines() if reason in known)


@pytest.fixture
def follow(routes):
    """Runs a call, finds the advice in the report, and runs it again as advised."""

    def check(op, call, advice, as_advised):
        call()
        assert "host" in routes.backends(op)
        assert advice in remedies(routes, op)
        routes.reset()
        as_advised()
        assert routes.backends(op) in ({"torch"}, {"triton"}, {"packed"})

    rocm_accel.enable(anywhere=True, rope="torch")
    return check


@pytest.mark.parametrize("op", ["rope", "attention", "norm", "glu"])
def test_routing_any_device(follow, op):
    def call(**options):
        rocm_accel.enable(rope="torch", **options)
        build("llama")(**batch("left"))

    follow(op, call, "enable(anywhere=True)", lambda: call(anywhere=True))


@pytest.mark.parametrize(
    ("model_type", "implementation"), [("llama", "eager"), ("gpt_oss", "eager"), ("llama", "flex_attention")]
)
@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def test_switching_the_attention(follow, model_type, implementation):
    model = build(model_type, attn_implementation=implementation)

    def switched():
        model.set_attn_implementation("rocm_accel")
        model(**batch("left"))

    follow("attention", lambda: model(**batch("left")), SWITCH, switched)


def llava(text, **options):
    vision = {"model_type": "clip_vision_model", **SMALL}
    config = transformers.LlavaConfig(text_config=build(text).config.to_dict(), vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, **options)


def test_switching_a_model_whose_parts_have_other_defaults(follow):
    model = llava("gpt_oss", attn_implementation="eager")

    def switched():
        model.set_attn_implementation("rocm_accel")
        model(**batch("left"))

    follow("attention", lambda: model(**batch("left")), SWITCH, switched)


def test_no_switch_is_advised_for_a_decoder_whose_vision_tower_alone_has_sdpa(routes):
    modeling = pytest.importorskip("transformers.models.inkling2.modeling_inkling2")
    sizes = {
        "vocab_size": 64,
        "head_dim": 16,
        "swa_head_dim": 16,
        "num_key_value_heads": 2,
        "sliding_window": 8,
    }
    experts = {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "n_routed_experts": 2, "num_experts": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config_class = modeling.Inkling2ForCausalLM.config_class
    options = {**SMALL, **sizes, **experts, **tokens, "num_hidden_layers": 4, "num_local_experts": 2}
    config = config_class(**{name: x for name, x in options.items() if name in config_class().to_dict()})
    rocm_accel.enable(anywhere=True, rope="torch")
    modeling.Inkling2ForCausalLM(config)(batch("plain")["input_ids"], use_cache=False)
    assert "cannot switch it to SDPA" in routes.reasons("attention")
    assert not remedies(routes, "attention")


def test_no_switch_is_advised_to_one_who_asks_for_the_weights(routes):
    rocm_accel.enable(anywhere=True, rope="torch")
    build("llama", attn_implementation="eager")(**batch("left"), output_attentions=True)
    assert routes.calls("attention") == {"host": 2}
    assert not remedies(routes, "attention")


@pytest.mark.parametrize("form", ["left", "packed"])
def test_passing_a_2d_mask_or_positions(follow, form):
    model, dense = build("llama"), torch.ones(3, 1, LENGTH, LENGTH).tril().bool()
    follow(
        "attention",
        lambda: model(batch(form)["input_ids"], attention_mask=dense),
        "pass a 2D attention_mask",
        lambda: model(**batch(form), use_cache=False),
    )


def test_no_2d_mask_is_asked_of_one_who_passed_it_with_an_image(routes):
    config = transformers.Gemma3Config(
        text_config={
            **SMALL,
            "vocab_size": 64,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "sliding_window": 8,
        },
        vision_config={**SMALL, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=60,
    )
    inputs = batch("right")
    tokens = inputs["input_ids"].clamp(max=59).index_fill(1, torch.arange(2, 6), 60)
    rocm_accel.enable(anywhere=True, rope="torch")
    transformers.Gemma3ForConditionalGeneration(config)(
        tokens,
        attention_mask=inputs["attention_mask"],
        pixel_values=torch.randn(3, 3, 16, 16),
        token_type_ids=(tokens == 60).long(),
    )
    assert "as in an image" in routes.reasons("attention")
    assert "attention_mask" not in remedies(routes, "attention")


@pytest.mark.skipif(not IS_V5, reason="transformers 4 has no registry of expert functions")
@pytest.mark.parametrize("is_multimodal", [False, True])
def test_switching_the_experts(follow, is_multimodal):
    model = llava("gpt_oss", attn_implementation="eager") if is_multimodal else build("gpt_oss")
    language_model = model.model.language_model if is_multimodal else model
    language_model.set_experts_implementation("eager")

    def switched():
        language_model.set_experts_implementation("grouped_mm")
        model(**batch("left"))

    follow("experts", lambda: model(**batch("left")), "set_experts_implementation('grouped_mm')", switched)


def test_reading_the_logits_after_the_backward_pass(follow):
    def step(reads_first):
        output = tiny()(**labelled())
        steps = [lambda: output.logits.argmax(-1), output.loss.backward]
        for each in steps if reads_first else reversed(steps):
            each()

    follow("loss", lambda: step(True), "read them after backward()", lambda: step(False))


def test_leaving_attention_to_us_for_unpad(follow):
    def call(**options):
        rocm_accel.enable(anywhere=True, rope="torch", unpad=True, **options)
        build("llama")(**labelled())

    follow("unpad", lambda: call(attention="host"), 'leave out attention="host"', call)


def test_masking_the_labels_for_unpad(follow):
    rocm_accel.enable(anywhere=True, rope="torch", unpad=True)
    model, inputs = build("llama"), batch("left")
    is_real = inputs["attention_mask"].bool()
    follows_a_token = is_real & torch.nn.functional.pad(is_real, (1, -1))
    follow(
        "unpad",
        lambda: model(**inputs, labels=inputs["input_ids"]),
        "set the labels of the padding to -100, and that of a left-padded row's first token",
        lambda: model(**inputs, labels=inputs["input_ids"].masked_fill(~follows_a_token, -100)),
    )

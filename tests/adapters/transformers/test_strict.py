"""``strict`` has one rule for all ops: it raises unless a call is served, or is the host's by design."""

import peft
import pytest
import torch

import rocm_accel
from tests.adapters.transformers.loss.support import labelled
from tests.adapters.transformers.models import IS_V5, batch, build, generate

EXPERTS = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}


def enable(**options):
    rocm_accel.enable(**{"anywhere": True, "strict": True, "rope": "torch", **options})


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "mixtral", "qwen3_moe", "gpt_oss", "bert"])
@pytest.mark.parametrize("has_lora", [False, True])
def test_stock_models_train_and_generate(routes, model_type, has_lora):
    enable()
    model = build(model_type, **(EXPERTS if model_type in ("mixtral", "qwen3_moe") else {}))
    if has_lora:
        targets = ["query"] if model_type == "bert" else ["q_proj", "o_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))
    model(**labelled()).loss.backward()
    if model_type != "bert":
        generate(model, batch("left"))
    assert sum(routes.calls("loss").values()) == 1
    for op in ("loss", "rope", "norm", "glu", *(("attention", "experts") if IS_V5 else ())):
        assert "host" not in routes.backends(op)


@pytest.mark.parametrize(
    ("model_type", "options", "op"),
    [
        ("llama", {"attn_implementation": "eager"}, "attention"),
        ("roformer", {"is_decoder": True}, "attention"),
        ("roformer", {"is_decoder": True}, "rope"),
        ("jetmoe", {**EXPERTS, "num_experts_per_tok": 2, "kv_channels": 16}, "experts"),
        ("cohere", {}, "norm"),
        ("bloom", {}, "glu"),
        ("mixtral", {**EXPERTS, "experts_implementation": "eager"}, "experts"),
    ],
)
def test_what_the_user_chose_or_is_no_call_of_the_op_is_only_counted(routes, model_type, options, op):
    enable()
    build(model_type, **options)(batch("plain")["input_ids"])
    assert routes.backends(op) == {"host"}


def _hook(path, hook=lambda *_: None):
    return lambda model: model.get_submodule(path).register_forward_hook(hook)


def _parametrize(model):
    torch.nn.utils.parametrize.register_parametrization(model.model.norm, "weight", torch.nn.Tanh())


@pytest.mark.parametrize(
    ("op", "change"),
    [("norm", _parametrize), ("glu", _hook("model.layers.0.mlp.act_fn")), ("loss", _hook("lm_head"))],
)
def test_any_op_raises_though_no_back_end_is_named(op, change):
    change(model := build("llama"))
    enable()
    with pytest.raises(RuntimeError, match=f"no back end can serve this {op} call"):
        model(**labelled())
    enable(**{op: "host"})
    model(**labelled())


@pytest.mark.parametrize(
    ("op", "reason"),
    [("glu", "accelerate's device_map hooks this layer"), ("loss", "accelerate's device_map hooks its head")],
)
def test_the_error_names_the_framework_behind_a_hook(op, reason):
    hook = eval("lambda *_: None", {"__name__": "accelerate.hooks"})
    model = build("llama")
    for module in model.modules():
        module.register_forward_pre_hook(hook)
    enable(**{"loss" if op == "glu" else "glu": "host"})
    with pytest.raises(RuntimeError, match=reason):
        model(**labelled())

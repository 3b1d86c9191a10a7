"""TRL's own trainers, with the arguments that published recipes give them."""

import inspect
import json

import pytest
import tokenizers
import torch
import transformers

import rocm_accel
from tests.adapters.transformers.models import VOCABULARY, build
from tests.adapters.transformers.unpad import support as unpad
from tests.support import assert_near

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
LENGTHS = (9, 4, 13, 6, 3, 11, 7, 5, 12, 2, 8, 10)


def new_tokenizer():
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w3")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", eos_token="w2")


def losses_and_changes(trainer):
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = [weight.detach().clone() for weight in weights]
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [torch.tensor(losses), *(new.detach() - old for new, old in zip(weights, before, strict=True))]


def train(folder, attention, lora, **options):
    """The losses of two steps, and what they did to the weights."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in LENGTHS]
    (file := folder / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    settings = {
        **{"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True},
        **{"max_length": 24, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False},
        **{"optim": "sgd", "learning_rate": 0.5, "model_init_kwargs": {"attn_implementation": attention}},
    }
    transformers.set_seed(0)
    trainer = trl.SFTTrainer(
        model=str(folder),
        args=trl.SFTConfig(folder / "run", **settings | options),
        train_dataset=datasets.Dataset.from_json(str(file), cache_dir=str(folder / "cache")),
        processing_class=new_tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear") if lora else None,
    )
    return losses_and_changes(trainer)


@pytest.mark.parametrize(
    ("attention", "lora", "options"),
    [
        ("flash_attention_2", False, {"packing": True}),
        ("flash_attention_2", True, {"packing": True, "padding_free": True}),
        ("flash_attention_3", False, {"padding_free": True, "max_length": None}),
        ("flash_attention_2", True, {}),
    ],
)
def test_a_recipe_that_names_flash_attention_needs_only_enable(tmp_path, routes, attention, lora, options):
    build("llama").save_pretrained(tmp_path)
    reference = train(tmp_path, "eager", lora, **options)
    assert max(float(change.abs().max()) for change in reference[1:]) > 1e-3

    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near(train(tmp_path, attention, lora, **options), reference, 1e-5)
    assert [routes.backends(op) for op in ("attention", "rope", "norm", "glu")] == [{"torch"}] * 4


@pytest.mark.parametrize("lora", [False, True])
def test_experts_are_routed_and_the_loss_is_trl_s_own(tmp_path, routes, lora):
    if '"position_ids": position_ids' not in inspect.getsource(transformers.GptOssModel):
        pytest.skip("this version's eager gpt-oss mixes packed documents, and so is no reference")
    build("gpt_oss").save_pretrained(tmp_path)
    reference = train(tmp_path, "eager", lora, packing=True)
    rocm_accel.enable(anywhere=True, rope="torch", experts="torch")
    assert_near(train(tmp_path, "flash_attention_2", lora, packing=True), reference, 1e-5)
    assert routes.backends("attention") == routes.backends("experts") == {"torch"}
    notes = rocm_accel.report().to_dict()["hosts"]["transformers"]["notes"]
    assert any("GptOssForCausalLM.forward is owned by trl" in note for note in notes)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_grpo_s_rollouts_are_replayed_and_follow_the_training(
    tmp_path, routes, device, graphs, short_stages, lora, is_mixed
):
    build("llama").save_pretrained(tmp_path)

    def rollouts():
        made = []

        def reward(completion_ids, **_):
            made.append(completion_ids)
            return [float(sum(row)) for row in completion_ids]

        settings = {
            **{"max_steps": 3, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "optim": "sgd"},
            **{"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 8},
            **{"use_cpu": device.type == "cpu", "bf16": is_mixed, "learning_rate": 0.5},
        }
        transformers.set_seed(0)
        trl.GRPOTrainer(
            model=str(tmp_path),
            reward_funcs=reward,
            args=trl.GRPOConfig(tmp_path / "run", **settings),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["w5 w6 w7", "w9"]}),
            processing_class=new_tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear") if lora else None,
        ).train()
        return made

    stock = rollouts()
    rocm_accel.enable(anywhere=True, rope="torch")
    ours = rollouts()
    # In bf16, rounding changes a draw sooner or later.
    assert is_mixed or ours == stock
    assert routes.calls("decode") == {"host": 2, "graph": 19}, routes.reasons("decode")
    assert len(graphs) == 1


def _words(length, offset):
    return " ".join(f"w{3 + (7 * n + offset) % 50}" for n in range(length))


def _rows(kind):
    prompts = [_words(1 + length // 2, length) for length in LENGTHS]
    good, bad = (
        [" " + _words(length, offset) for length in order]
        for offset, order in enumerate((LENGTHS, LENGTHS[::-1]))
    )
    return {
        "SFT": {"prompt": prompts, "completion": good},
        "KTO": {"prompt": prompts, "completion": good, "label": [n % 2 == 0 for n in range(len(good))]},
        "GRPO": {"prompt": prompts},
    }.get(kind, {"prompt": prompts, "chosen": good, "rejected": bad})


def _train_any(folder, device, kind, lora):
    settings = {
        **{"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True},
        **{"per_device_train_batch_size": 4, "use_cpu": device.type == "cpu", "bf16": False},
        **{"optim": "sgd", "learning_rate": 0.5, "gradient_checkpointing": True},
    }
    more = {}
    if kind == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
        more["reward_funcs"] = lambda completion_ids, **_: [float(sum(row)) for row in completion_ids]
    transformers.set_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=str(folder),
        args=getattr(trl, f"{kind}Config")(folder / "run", **settings),
        train_dataset=datasets.Dataset.from_dict(_rows(kind)),
        processing_class=new_tokenizer(),
        peft_config=lora
        and peft.LoraConfig(target_modules="all-linear", task_type="SEQ_CLS" if kind == "Reward" else None),
        **more,
    )
    return losses_and_changes(trainer)


@pytest.mark.parametrize(
    ("kind", "model_type", "lora"),
    [
        *[(kind, "llama", lora) for kind in ("SFT", "DPO", "KTO", "GRPO", "Reward") for lora in (None, True)],
        ("SFT", "qwen3_moe", None),
    ],
)
def test_every_trainer_skips_its_padding(tmp_path, device, routes, kind, model_type, lora):
    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "output_router_logits": True,
    }
    build(model_type, **experts if model_type == "qwen3_moe" else {}).save_pretrained(tmp_path)
    stock = _train_any(tmp_path, device, kind, lora)
    assert max(float(change.abs().max()) for change in stock[1:]) > 1e-3
    unpad.enable(decode="host")
    assert_near(_train_any(tmp_path, device, kind, lora), stock, 1e-4)
    assert routes.calls("unpad").get("packed", 0) >= 2, routes.reasons("unpad")
    for reason in routes.reasons("unpad").splitlines():
        assert reason.endswith(("it is generating", "no padding to remove", "no attention_mask"))
    assert not lora or "torch" in routes.backends("lora")


def test_a_label_that_trl_predicts_from_the_padding_keeps_it(routes):
    trl.trainer.utils.add_fused_lm_head(model := build("llama"))
    inputs = unpad.padded("right") | {"fused_lm_head": True}
    inputs["labels"] = inputs["input_ids"]
    stock = model(**inputs).log_probs
    unpad.enable()
    assert_near([model(**inputs).log_probs], [stock], 1e-5)
    assert "a prediction from a padded position" in routes.reasons("unpad")

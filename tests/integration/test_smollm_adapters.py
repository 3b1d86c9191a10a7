"""A real checkpoint in bf16 under TRL's trainers. A CPU would take minutes."""

import random
from functools import partial

import pytest
import torch
import transformers

import rocm_accel
from tests.support import needs_gpu

trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [pytest.mark.network, pytest.mark.once, needs_gpu]


def sums(count):
    """Gives prompts, right answers and wrong answers, of many lengths."""
    draw = random.Random(0)
    for _ in range(count):
        numbers = [draw.randrange(10) for _ in range(draw.randrange(2, 30))]
        steps = [f" {sum(numbers[:n])} and {x} make {sum(numbers[: n + 1])}." for n, x in enumerate(numbers)]
        yield (
            f"Add up {', '.join(map(str, numbers))}.",
            "".join(steps),
            "".join(draw.sample(steps, 2)).replace("make", "is"),
        )


def loss_curve(folder, kind, steps, columns):
    dtype = torch.bfloat16
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    loading = {"quantization_config": transformers.BitsAndBytesConfig(**four_bits)} if kind == "SFT" else {}
    transformers.set_seed(0)
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": 8,
        "logging_steps": 1,
        "bf16": True,
    }
    settings |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    trainer = getattr(trl, f"{kind}Trainer")(
        transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, **loading),
        args=getattr(trl, f"{kind}Config")(folder, learning_rate=5e-4 if kind == "SFT" else 1e-4, **settings),
        train_dataset=datasets.Dataset.from_list(
            [dict(zip(columns, x, strict=False)) for x in sums(8 * steps)]
        ),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
    )
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])


def assert_follows(train, routes, mean_distance, **settings):
    stock = train()
    rocm_accel.enable(anywhere=True, **settings)
    ours = train()
    assert stock[-3:].mean() < 0.8 * stock[0]
    assert (ours - stock).abs().mean() < mean_distance
    assert routes.calls("lora")["triton"] == 2 * 210 * len(ours)


def test_qlora_under_the_sft_trainer(tmp_path, routes):
    pytest.importorskip("bitsandbytes")
    assert_follows(partial(loss_curve, tmp_path, "SFT", 50, ("prompt", "completion")), routes, 0.004)


def test_lora_under_the_dpo_trainer_without_padding(tmp_path, routes):
    train = partial(loss_curve, tmp_path, "DPO", 20, ("prompt", "chosen", "rejected"))
    # This loss subtracts long sums of log-probabilities, so bf16 moves it more.
    assert_follows(train, routes, 0.03, unpad=True)
    assert routes.calls("unpad") == {"packed": 2 * 20}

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


def loss_curve(folder, kind, steps, columns, dtype):
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    loading = {"quantization_config": transformers.BitsAndBytesConfig(**four_bits)} if kind == "SFT" else {}
    transformers.set_seed(0)
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": 8,
        "logging_steps": 1,
        "bf16": dtype is torch.bfloat16,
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
    # TRL casts a quantised model's adapters to bf16.
    for weight in trainer.model.parameters() if dtype is torch.float32 else ():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])


def assert_follows(train, routes, **settings):
    """Rounding moves stock's own curve too, and ours may be twice as far from the one in fp32."""
    exact, stock = train(torch.float32), train(torch.bfloat16)
    rocm_accel.enable(anywhere=True, **settings)
    ours = train(torch.bfloat16)
    errors = [float((curve - exact).abs().mean()) for curve in (ours, stock)]
    print("First and last losses", ours[[0, -1]], stock[[0, -1]], "and mean errors", errors)
    assert stock[-3:].mean() < 0.8 * stock[0]
    assert errors[0] <= 2 * errors[1]
    assert routes.calls("lora")["triton"] == 2 * 210 * len(ours)


def test_qlora_under_the_sft_trainer(tmp_path, routes):
    pytest.importorskip("bitsandbytes")
    assert_follows(partial(loss_curve, tmp_path, "SFT", 50, ("prompt", "completion")), routes)


def test_lora_under_the_dpo_trainer_without_padding(tmp_path, routes):
    assert_follows(
        partial(loss_curve, tmp_path, "DPO", 20, ("prompt", "chosen", "rejected")), routes, unpad=True
    )
    assert routes.calls("unpad") == {"packed": 2 * 20}

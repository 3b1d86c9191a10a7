"""A real checkpoint under Trainer, with nothing added but ``enable()``."""

import pytest
import torch
import transformers

import rocm_accel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 3
pytestmark = [pytest.mark.network, pytest.mark.once]


def loss_curve(folder, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    # The collator pads them all.
    texts = [f"{n} and {n} make {2 * n}." + " That is even." * (n % 2) for n in range(2 * STEPS)]
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 1e-4, "logging_steps": 1},
        **{"use_cpu": device.type == "cpu", "report_to": [], "save_strategy": "no", "disable_tqdm": True},
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[tokenizer(text) for text in texts],
        data_collator=transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm=False, pad_to_multiple_of=24
        ),
    )
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, calls this small are left to the host")
def test_training_follows_stocks_curve_with_all_five_ops_routed(tmp_path, device, routes, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    stock = loss_curve(tmp_path, device)
    rocm_accel.enable(anywhere=True)
    ours = loss_curve(tmp_path, device)
    torch.testing.assert_close(ours, stock, rtol=0, atol=2e-4)
    assert len(ours) == STEPS
    assert ours[-1] < ours[0]
    calls_per_step = {"rope": 30, "attention": 30, "norm": 61, "glu": 30, "loss": 1}
    for op, calls in calls_per_step.items():
        assert routes.calls(op) == {"torch": STEPS * calls}, op

"""The loss stays fused under transformers' Trainer."""

import pytest
import torch
import transformers

from tests.adapters.transformers.loss.support import BACKEND, before_and_after, tiny
from tests.adapters.transformers.models import VOCABULARY
from tests.support import assert_near, needs_gpu


def rows():
    """Unequal numbers of labels, so that a mean of means would differ from the mean."""
    tokens = torch.randint(1, VOCABULARY, (4, 15), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(15) < 15 - count, -100)}
        for row, count in zip(tokens, (2, 5, 9, 14), strict=True)
    ]


@pytest.fixture
def make_trainer(tmp_path, device):
    def make(batch=4, compute_metrics=None, **options):
        arguments = transformers.TrainingArguments(
            tmp_path,
            **{"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch},
            **{"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0},
            **{"use_cpu": device.type == "cpu", "report_to": [], "save_strategy": "no", "disable_tqdm": True},
            **options,
        )
        return transformers.Trainer(
            tiny(), arguments, train_dataset=rows(), eval_dataset=rows(), compute_metrics=compute_metrics
        )

    return make


def loss_and_updates(trainer):
    before = [p.detach().clone() for p in trainer.model.parameters()]
    loss = torch.tensor(trainer.train().training_loss)
    return [loss, *(p.detach() - old for p, old in zip(trainer.model.parameters(), before, strict=True))]


@pytest.mark.parametrize(
    ("batch", "options", "tolerance"),
    [
        (4, {}, 1e-6),
        (1, {"gradient_checkpointing": True}, 1e-6),
        (1, {"bf16": True}, 4e-3),
        pytest.param(2, {"fp16": True}, 5e-4, marks=needs_gpu),
    ],
)
def test_training(make_trainer, routes, products, batch, options, tolerance):
    stock, ours = before_and_after(lambda: loss_and_updates(make_trainer(batch, **options)))
    assert_near(ours, stock, tolerance)
    assert routes.calls("loss") == {BACKEND: 8 // batch}
    assert not products


def test_fp16_with_a_loss_scale_as_trainer_runs_it(device, routes, products):
    """Trainer takes fp16 only on a GPU."""
    from accelerate.utils import convert_outputs_to_fp32

    def step():
        model, scaler = tiny(device=device), torch.amp.GradScaler(device.type, init_scale=2**20)
        optimiser, scales = torch.optim.SGD(model.parameters(), lr=0.1), []
        forward = convert_outputs_to_fp32(torch.autocast(device.type, torch.float16)(model.forward))
        inputs = {name: x.to(device) for name, x in transformers.default_data_collator(rows()).items()}
        for _ in range(6):
            optimiser.zero_grad()
            scaler.scale(forward(**inputs).loss).backward()
            scaler.step(optimiser)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, [p.detach() for p in model.parameters()]

    (stock_scales, stock), (scales, ours) = before_and_after(step)
    assert scales == stock_scales
    assert scales[-2] == scales[-1] < 2**20
    assert_near(ours, stock, 5e-4)
    assert routes.calls("loss") == {BACKEND: 6}
    assert not products


def test_metrics_get_stocks_logits(make_trainer, routes):
    def evaluate():
        seen = []
        trainer = make_trainer(bf16=True, compute_metrics=lambda x: seen.append(x.predictions) or {})
        return torch.tensor(trainer.evaluate()["eval_loss"]), torch.from_numpy(seen[0])

    stock, ours = before_and_after(evaluate)
    assert_near(ours[:1], stock[:1], 1e-6)
    assert torch.equal(ours[1], stock[1])
    assert routes.calls("loss") == {BACKEND: 1}


def test_label_smoothing_withholds_the_labels_and_the_report_says_so(make_trainer, routes):
    stock, ours = before_and_after(
        lambda: loss_and_updates(make_trainer(label_smoothing_factor=0.1)), strict=True
    )
    assert_near(ours, stock, 1e-6)
    assert routes.calls("loss") == {"host": 2}
    assert routes.reasons("loss").startswith("LlamaForCausalLM: it was given no labels")
    assert "label_smoothing_factor" in routes.reasons("loss")

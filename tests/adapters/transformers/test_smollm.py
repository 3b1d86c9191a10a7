"""A real checkpoint."""

import pytest
import torch
import transformers

import rocm_accel
from rocm_accel.cli.demo import jobs
from rocm_accel.cli.main import main

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [pytest.mark.network, pytest.mark.once]


def test_same_greedy_tokens_and_loss(device, routes, enable):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
    prompts = ["The three primary colours are", "Gravity is", "def fibonacci(n):\n    if n < 2:"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)

    def run():
        with torch.no_grad():
            return model.generate(**inputs, max_new_tokens=16, do_sample=False), model(
                **inputs, labels=labels
            ).loss

    stock_tokens, stock_loss = run()
    enable(strict=True, rope="torch" if device.type == "cpu" else None)
    tokens, loss = run()
    assert torch.equal(tokens, stock_tokens)
    torch.testing.assert_close(loss, stock_loss)
    calls = 17 * model.config.num_hidden_layers
    for op in ("rope", "attention"):
        assert "host" not in routes.backends(op)
        assert sum(routes.calls(op).values()) == calls
    assert rocm_accel.report().to_dict()["hosts"]["transformers"]["state"] == "patched"


@pytest.mark.parametrize("do_sample", [False, True])
def test_replayed_steps_give_the_same_tokens(device, routes, graphs, do_sample):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
    inputs = tokenizer(["Once upon a time, in a", "Gravity is"], padding=True, return_tensors="pt").to(device)
    count = 200 if device.type == "cuda" else 20

    def run():
        torch.manual_seed(1)
        return model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=do_sample)

    stock = run()
    rocm_accel.enable(anywhere=True, rope="torch" if device.type == "cpu" else None)
    assert torch.equal(run(), stock)
    assert routes.calls("decode") == {"host": 9, "graph": count - 10}


def test_the_demo_takes_it(capsys, monkeypatch, device, routes):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(jobs, "_SENTENCES", ("Bread needs flour.", "Seven is prime."))
    job = jobs.checkpoint(NAME, device)
    short = job._replace(lora=job.lora._replace(steps=2), full=job.full._replace(steps=2), new_tokens=4)
    monkeypatch.setattr(jobs, "checkpoint", lambda name, device: {NAME: short}[name])
    assert main(["demo", "--model", NAME]) == 0
    assert NAME in capsys.readouterr().out
    assert routes.backends("lora") - {"host"}

import re
import sys
from types import ModuleType

import peft
import pytest
import torch

from rocm_accel import report
from rocm_accel.cli.demo import jobs, runs, verdicts
from rocm_accel.cli.main import main
from tests.support import ATTENTION


@pytest.fixture
def short_job(monkeypatch, device):
    job = jobs.toy(device)
    recipes = {"lora": job.lora._replace(steps=2), "full": job.full._replace(steps=1)}
    short = job._replace(**recipes, documents=job.documents[:2], new_tokens=2)
    monkeypatch.setattr(jobs, "toy", lambda device: short)


def verdict_of_each_part(output):
    return dict(re.findall(r"^(\S[^,\n]*),.* (results agree|RESULTS DIFFER)$", output, re.MULTILINE))


def test_demo(capsys, routes, device):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    parts = ("LoRA", "Full fine-tuning", "generate")
    assert verdict_of_each_part(output) == dict.fromkeys(parts, "results agree")
    assert "48 of 48 the same" in output
    assert [output.count(label) for label in ("last loss", "kept for the backward", "x the speed")] == [
        2,
        2,
        3,
    ]
    assert output.count("peak GPU memory") == (3 if device.type == "cuda" else 0)
    assert re.search(r"^peft +lora +(torch|triton) ", output, re.MULTILINE)
    assert "host" not in routes.backends("lora")
    assert ATTENTION in routes.backends("attention")
    assert routes.backends("rope") - {"host"}


def test_adapters_that_learn_nothing_fail_the_demo(capsys, monkeypatch, short_job):
    def with_adapters(load, original=jobs.with_adapters):
        model = original(load)
        if report().to_dict()["hosts"]["peft"]["state"] == "patched":
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.register_hook(torch.zeros_like)
        return model

    monkeypatch.setattr(jobs, "with_adapters", with_adapters)
    assert main(["demo"]) == 1
    found = verdict_of_each_part(capsys.readouterr().out)
    assert (found["LoRA"], found["Full fine-tuning"]) == ("RESULTS DIFFER", "results agree")


def test_without_peft_the_rest_runs(capsys, monkeypatch, short_job):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "LoRA was left out, because it needs PEFT: pip install peft" in output
    assert list(verdict_of_each_part(output)) == ["Full fine-tuning", "generate"]


def test_a_broken_peft_leaves_lora_out(monkeypatch):
    broken = ModuleType("peft")
    broken.__spec__ = peft.__spec__
    monkeypatch.setitem(sys.modules, "peft", broken)
    with pytest.raises(
        jobs.NoAdapters, match=r"cannot be imported \(ImportError.*pip install --upgrade peft"
    ):
        jobs.with_adapters(torch.nn.Identity)


def test_a_model_that_peft_refuses_leaves_lora_out():
    with pytest.raises(jobs.NoAdapters, match="PEFT refuses this model"):
        jobs.with_adapters(torch.nn.Identity)


@pytest.mark.parametrize(
    ("tokens", "dtype", "agree"),
    [
        ([[0, 0, 0], [0, 0, 0]], torch.float32, True),
        ([[0, 0, 0], [0, 1, 0]], torch.float32, False),
        ([[0, 0, 0], [0, 1, 4]], torch.bfloat16, True),
        ([[0, 0, 2], [0, 1, 0]], torch.bfloat16, False),
    ],
)
def test_tokens_may_part_only_at_a_near_tie_in_bf16(tokens, dtype, agree):
    scores, cost = torch.tensor([10, 9.9, 8, 0, 0, 0, -torch.inf]).expand(2, 3, -1), runs.Cost(1, None)
    stock, ours = (runs.Generation(x, scores, cost) for x in (scores.argmax(2), torch.tensor(tokens)))
    assert verdicts.on_generation(stock, ours, dtype).agree == agree

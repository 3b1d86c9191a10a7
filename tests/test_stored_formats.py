"""Files that the first release wrote, on a CPU. Every later release has to read them whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import rocm_accel
from rocm_accel.reporting import gathering
from rocm_accel.routing import machine, plan_file, verdicts
from rocm_accel.system.files import cache_folder

STORED = Path(__file__).with_name("stored") / "format_1"
PLAN = json.loads((STORED / "plan.json").read_text())


@pytest.fixture(autouse=True)
def _the_machine_that_wrote_them(monkeypatch, fresh_backends):
    for module in (machine, verdicts):
        monkeypatch.setattr(module, "describe", lambda device: PLAN["machine"])


def test_a_plan_is_read_whole_and_written_the_same(tmp_path):
    plan = plan_file.read(STORED / "plan.json")
    plan_file.write(plan._replace(path=tmp_path / "again.json"))
    assert json.loads((tmp_path / "again.json").read_text()) == PLAN


@pytest.mark.parametrize("op", ["rope", "attention"])
def test_a_plan_still_steers_the_calls_that_it_timed(monkeypatch, routes, op):
    monkeypatch.setenv("ROCM_ACCEL_PLAN", str(STORED / "plan.json"))
    choice = next(c for c in PLAN["choices"] if (c["host"], c["op"]) == ("direct", op))
    q, k = torch.randn(2, 16, 32, 128), torch.randn(2, 16, 8, 128)
    if op == "rope":
        rocm_accel.rope(q.transpose(0, 1), angles=torch.randn(16, 128), layout="sbhd")
    else:
        rocm_accel.attention(q, k, k, causal=True)
    assert routes.calls(op) == {choice["backend"]: 1}
    assert routes.reasons(op) == f"plan: {choice['backend']} was the fastest at about this size"


def test_verify_s_failures_still_bar_their_kinds(routes):
    (stored,) = STORED.glob("[0-9a-f]" * 32 + ".json")
    (cache_folder() / "bars").mkdir(parents=True)
    shutil.copy(stored, cache_folder() / "bars")
    assert verdicts.verify_failures(PLAN["machine"]) == json.loads(stored.read_text())["bars"]
    rocm_accel.enable(hosts=[], rope="torch")
    x, angles = torch.randn(4, 2, 2, 128), torch.randn(4, 128)
    rocm_accel.rope(x, angles=angles, layout="sbhd")
    with pytest.warns(
        RuntimeWarning, match="failed rocm-accel verify on this machine: Megatron, interleaved"
    ):
        rocm_accel.rope(x, angles=angles, layout="sbhd", interleaved=True)
    assert routes.calls("rope") == {"torch": 1, "host": 1}


def test_a_report_opens_with_every_key_and_value(tmp_path):
    stored = json.loads(shutil.copy(STORED / "report.json", tmp_path / "report.json").read_text())
    opened = gathering.merge(tmp_path).to_dict()
    assert {key: opened[key] for key in stored} == stored

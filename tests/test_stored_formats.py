"""Files that version 0.1.0 wrote, on a CPU. Every later release has to read them whole.

``format_1`` is from when it had two ops. Verify's failures come from runs with spoilt results.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import rocm_accel
from rocm_accel.cli import verify
from rocm_accel.cli.main import main
from rocm_accel.measuring import session
from rocm_accel.reporting import gathering
from rocm_accel.routing import machine, plan_file, verdicts
from rocm_accel.routing.machine import describe
from rocm_accel.system.child_process import Child
from rocm_accel.system.files import cache_folder

STORED = Path(__file__).with_name("stored") / "format_1"
SIX_OPS = STORED.with_name("format_1_six_ops")
PLAN = json.loads((STORED / "plan.json").read_text())
#: Each op's first call in the plan of six ops.
CALLS = {
    "rope": lambda x: rocm_accel.rope(x(16, 2, 4, 16), angles=x(16, 16), layout="sbhd"),
    "attention": lambda x: rocm_accel.attention(x(2, 16, 4, 16), *x(2, 2, 16, 2, 16), causal=True),
    "norm": lambda x: rocm_accel.rms_norm(x(2, 16, 64), x(64)),
    "glu": lambda x: rocm_accel.glu(*x(2, 2, 16, 64)),
    "experts": lambda x: rocm_accel.experts(
        x(16, 64), torch.randint(4, (16, 2)), x(16, 2), x(4, 128, 64), x(4, 64, 64)
    ),
    "loss": lambda x: rocm_accel.linear_cross_entropy(x(32, 64), x(512, 64), torch.arange(32)),
}
each_folder = pytest.mark.parametrize("folder", [STORED, SIX_OPS], ids=lambda folder: folder.name)


def restore_failures(folder):
    """Puts the file into the cache, under the name that it had, and gives what it holds."""
    (stored,) = folder.glob("[0-9a-f]" * 32 + ".json")
    (cache_folder() / "bars").mkdir(parents=True)
    shutil.copy(stored, cache_folder() / "bars")
    return json.loads(stored.read_text())["bars"]


@pytest.fixture(autouse=True)
def _the_machine_that_wrote_them(monkeypatch, fresh_backends):
    for module in (machine, verdicts):
        monkeypatch.setattr(module, "describe", lambda device: PLAN["machine"])


def test_a_machine_is_described_by_the_same_facts():
    """One more fact, such as our own version, would void every stored plan and failure."""
    assert describe(torch.device("cpu")).keys() == PLAN["machine"].keys()


@each_folder
def test_a_plan_is_read_whole_and_written_the_same(tmp_path, folder):
    plan = plan_file.read(folder / "plan.json")
    plan_file.write(plan._replace(path=tmp_path / "again.json"))
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(plan.path.read_text())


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


@pytest.mark.parametrize("op", CALLS)
def test_a_plan_still_steers_each_op(monkeypatch, routes, op):
    monkeypatch.setenv("ROCM_ACCEL_PLAN", str(SIX_OPS / "plan.json"))
    choices = json.loads((SIX_OPS / "plan.json").read_text())["choices"]
    backend = next(c["backend"] for c in choices if (c["host"], c["op"]) == ("direct", op))
    CALLS[op](torch.randn)
    assert routes.calls(op) == {backend: 1}
    assert routes.reasons(op) == f"plan: {backend} was the fastest at about this size"


@each_folder
def test_verify_s_failures_are_read_whole(folder):
    assert restore_failures(folder) == verdicts.verify_failures(PLAN["machine"])


@pytest.mark.parametrize("op", CALLS)
def test_verify_s_failures_still_bar_each_op_s_back_end(routes, op):
    restore_failures(SIX_OPS)
    rocm_accel.enable(hosts=[], **{op: "torch"})
    with pytest.warns(RuntimeWarning, match=f"the {op} back end 'torch' is barred"):
        CALLS[op](torch.randn)
    assert routes.calls(op) == {"host": 1}
    assert "torch: failed rocm-accel verify on this machine" in routes.reasons(op)


def test_a_norm_with_a_gate_or_groups_is_stored_under_the_words_of_a_plain_one(monkeypatch, routes):
    """They share their kernels, so a failure that was stored before there were gates bars them too."""
    x, weight = torch.ones(2, 16, 64), torch.ones(64)
    monkeypatch.setenv("ROCM_ACCEL_PLAN", str(SIX_OPS / "plan.json"))
    rocm_accel.rms_norm(x, weight, gate=x, group_size=32)
    assert routes.reasons("norm") == "plan: host was the fastest at about this size"
    routes.reset()
    restore_failures(SIX_OPS)
    rocm_accel.enable(hosts=[], norm="torch")
    with pytest.warns(RuntimeWarning, match="failed rocm-accel verify on this machine"):
        rocm_accel.rms_norm(x, weight, gate=x)
    assert routes.calls("norm") == {"host": 1}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the failures are a CPU's")
def test_a_verify_that_passes_clears_every_stored_failure(monkeypatch, tmp_path, routes):
    restore_failures(SIX_OPS)
    monkeypatch.setattr(verify, "DTYPES", ("float32",))
    monkeypatch.setattr(Child, "call", lambda self, seconds, function, *arguments: function(*arguments))
    monkeypatch.setattr(session, "describe_machine", machine.describe)
    assert main(["verify", "--backend", "torch", "--out", str(tmp_path / "report.json")]) == 0
    assert verdicts.verify_failures(PLAN["machine"]) == {}
    verdicts.in_process.clear()
    rocm_accel.enable(hosts=[], **dict.fromkeys(CALLS, "torch"))
    for op, call in CALLS.items():
        routes.reset()
        call(torch.randn)
        assert routes.calls(op) == {"torch": 1}


def test_verify_s_failures_bar_only_their_kinds(routes):
    restore_failures(STORED)
    rocm_accel.enable(hosts=[], rope="torch")
    x, angles = torch.randn(4, 2, 2, 128), torch.randn(4, 128)
    rocm_accel.rope(x, angles=angles, layout="sbhd")
    with pytest.warns(
        RuntimeWarning, match="failed rocm-accel verify on this machine: Megatron, interleaved"
    ):
        rocm_accel.rope(x, angles=angles, layout="sbhd", interleaved=True)
    assert routes.calls("rope") == {"torch": 1, "host": 1}


@each_folder
def test_a_report_opens_with_every_key_and_value(tmp_path, folder):
    stored = json.loads(shutil.copy(folder / "report.json", tmp_path / "report.json").read_text())
    opened = gathering.merge(tmp_path).to_dict()
    assert {key: opened[key] for key in stored} == stored

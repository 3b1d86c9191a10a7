import json
import sys
from pathlib import Path

import pytest
import torch

from rocm_accel import registry
from rocm_accel.cli import tune
from rocm_accel.cli.main import main
from rocm_accel.cli.tune import candidates
from rocm_accel.measuring import session, workloads
from rocm_accel.measuring.workloads import megatron
from rocm_accel.ops.rope.backends.pytorch import TorchRope
from rocm_accel.registry import HOST_BACKEND
from rocm_accel.routing import router
from rocm_accel.settings import resolve
from tests.adapters.apex import double

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="names the CPU's back ends")


@pytest.fixture
def clock(monkeypatch):
    """Real work and a made-up time: a back end wins on large calls only."""

    def wall_seconds(work, device):
        work()
        route = next(reversed(router.routes_so_far()), None)
        if route is None or route.name == HOST_BACKEND:
            return 1.0
        large = {"glu": 20000, "loss": 20000, "experts": 64}.get(route.request.op, 5000)
        return 0.5 if route.request.size > large else 2.0

    monkeypatch.setattr(session, "wall_seconds", wall_seconds)


def test_the_plan_gives_each_case_its_fastest(command, in_process, clock, config_folder, monkeypatch):
    model = config_folder("mixtral", sliding_window=8)
    code, results = command("tune", "--model", model, "--out", "plans/plan.json")
    assert code == 0
    timed = [
        ("transformers", "rope"),
        ("transformers", "attention"),
        *(("direct", op) for op in registry.OPS),
    ]
    assert {(case["host"], case["op"], case["best"]) for case in results["cases"]} == {
        (*pair, best) for pair in timed for best in ("host", "torch")
    }
    assert {case["planned_over_best"] for case in results["cases"]} == {1.0}
    assert [path.name for path in Path("plans").iterdir()] == ["plan.json"]

    monkeypatch.setenv("ROCM_ACCEL_PLAN", "plans/plan.json")
    settings = resolve(anywhere=True, strict=True)
    for job, case in zip(workloads._jobs(str(model), False), results["cases"], strict=True):
        reasons = (f"plan: {case['best']} was the fastest at about this size",)
        assert workloads.routes_of(job, settings) == [(case["best"], reasons)], job


@pytest.mark.parametrize(
    ("host", "noise", "winner"), [(0.99, 0.0, "torch"), (0.9, 0.05, "torch"), (0.9, 0.01, HOST_BACKEND)]
)
def test_a_lead_within_the_noise_leaves_the_default(host, noise, winner):
    seconds = {HOST_BACKEND: host, "torch": 1.0}
    timing = candidates.Timing(seconds, dict.fromkeys(seconds, noise), {}, {}, default="torch")
    assert tune._winner([timing]) == winner


def test_a_wrong_back_end_is_not_timed(command, in_process, clock, config_folder, monkeypatch):
    def forward(self, call, original=TorchRope.reference):
        return tuple(y * (1 + (y.numel() > 5000)) for y in original(call))

    monkeypatch.setattr(TorchRope, "reference", forward)
    code, results = command("tune", "--model", config_folder())
    large = [case for case in results["cases"] if case["op"] == "rope" and "128" in case["case"]]
    assert all(
        case["problems"]["torch"].startswith("wrong") and case["best"] == HOST_BACKEND for case in large
    )
    choices = json.loads(Path("rocm-accel-plan.json").read_text())["choices"]
    assert (code, {choice["backend"] for choice in choices if choice["op"] == "rope"}) == (1, {HOST_BACKEND})


def test_with_nothing_to_time_the_old_plan_stays(command, in_process, config_folder):
    Path("rocm-accel-plan.json").write_text("old")
    code, results = command("tune", "--model", config_folder(), "--backend", "aotriton")
    attention = [case for case in results["cases"] if case["op"] == "attention"]
    assert (code, attention[-1]["absent"]) == (1, {"aotriton": "needs an AMD GPU"})
    assert Path("rocm-accel-plan.json").read_text() == "old"


@pytest.mark.filterwarnings("ignore:.*is barred")
def test_dtype_and_dropout_are_the_job_s_and_an_unbuilt_aiter_is_named(
    in_process, clock, config_folder, rocm, aiter, capsys
):
    rocm("2.13")
    aiter()
    arguments = ["--dtype", "float16", "--backend", "aiter", "--backend", "aotriton"]
    assert main(["tune", "--model", str(config_folder(attention_dropout=0.1)), *arguments]) == 0
    kinds = [choice["kind"] for choice in json.loads(Path("rocm-accel-plan.json").read_text())["choices"]]
    assert {(kind.partition(",")[0], "dropout" in kind) for kind in kinds} == {
        ("float16", False),
        ("float16", True),
    }
    assert "back end aiter could not always compete" in capsys.readouterr().err


def test_apex_competes_with_its_own_kernel(in_process, clock, config_folder, monkeypatch, tmp_path):
    # The double has no backward kernels.
    monkeypatch.setattr(megatron, "with_backward", lambda forward, leaves, inputs: forward)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, double.EXTENSION, extension := double.extension())
    double.install(tmp_path, double.source(True))
    try:
        jobs = [job for job in workloads._jobs(str(config_folder()), False) if job.host == "apex"]
        timings = [candidates.time_candidates(job, {"torch": candidates.Candidate("torch")}) for job in jobs]
    finally:
        double.forget()
    assert [sorted(timing.seconds) for timing in timings] == [["host", "torch"]] * 4
    assert extension.calls

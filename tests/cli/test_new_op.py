"""An op is one folder and one row: ``tests/toy_op`` works everywhere with nothing else edited."""

import json
from pathlib import Path

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.cli.main import main
from rocm_accel.measuring.workloads import megatron, replay
from tests.support import ROOT


@pytest.fixture(autouse=True)
def _toy(monkeypatch, in_process):
    monkeypatch.setitem(registry.OPS, "toy", "tests.toy_op")
    yield
    vars(rocm_accel).pop("square", None)


@pytest.fixture
def toy_alone(monkeypatch):
    """The other ops would only take time."""
    monkeypatch.setattr(registry, "OPS", {"toy": registry.OPS["toy"]})
    monkeypatch.setattr(registry, "STEP_OPS", {})
    for module in (megatron, replay):
        monkeypatch.setattr(module, "workloads", lambda *_: [])


def test_enable_the_variable_and_the_report(routes, monkeypatch):
    x = torch.randn(3, 16)
    rocm_accel.enable(hosts=[], toy="narrow,torch")
    assert torch.equal(rocm_accel.square(x), x * x)
    assert (routes.calls("toy"), routes.reasons("toy")) == ({"torch": 1}, "narrow: does not take rows of 16")
    assert "toy" in str(rocm_accel.report())
    monkeypatch.setenv("ROCM_ACCEL_TOY", "narrow")
    rocm_accel.enable(hosts=[], strict=True)
    with pytest.raises(RuntimeError, match="no back end can serve this toy call"):
        rocm_accel.square(x)


@pytest.mark.parametrize("backend", ["narrow", "host"])
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_its_gradient_and_the_compiler(routes, fresh_compiler, compiler, backend):
    rocm_accel.enable(hosts=[], toy=backend)
    square = (
        torch.compile(rocm_accel.square, backend=compiler, fullgraph=True) if compiler else rocm_accel.square
    )
    x, grad = torch.randn(8, 3, dtype=torch.float64, requires_grad=True), torch.randn(3, 8)
    out = square(x.T)
    torch.testing.assert_close((out, *torch.autograd.grad(out, x, grad)), (x.T**2, 2 * x * grad.T))
    # A traced formula would count no call.
    assert routes.calls("toy") == {backend: 1}


def test_its_second_derivative(routes):
    assert torch.autograd.gradgradcheck(
        rocm_accel.square, torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    )
    assert routes.backends("toy") == {"narrow"}


def test_it_has_no_autograd_or_library_code_of_its_own():
    source = "".join(path.read_text() for path in (ROOT / "tests" / "toy_op").rglob("*.py"))
    assert [word for word in ("autograd", "torch.library", "torch.ops") if word in source] == []


def test_run_has_its_flag(capsys):
    assert main(["run", "--toy", "fastest", "true"]) == 2
    assert "the choices are narrow, torch, host" in capsys.readouterr().err


def test_doctor(command, toy_alone):
    rows = command("doctor")[1]["backends"]
    assert [(row["op"], row["backend"], row["state"]) for row in rows] == [
        ("toy", "narrow", "usable"),
        ("toy", "torch", "usable"),
    ]


def test_verify(command, toy_alone):
    code, results = command("verify", "--backend", "narrow")
    assert (code, {(row["case"], row["status"]) for row in results["rows"]}) == (
        0,
        {("narrow", "passed"), ("wide", "refused")},
    )


def test_tune_and_its_plan(command, toy_alone, routes, monkeypatch, device):
    code, results = command("tune", "--small", "--dtype", "float32")
    assert (code, [sorted(case["seconds"]) for case in results["cases"]]) == (0, [["host", "torch"]] * 2)
    choice = json.loads(Path("rocm-accel-plan.json").read_text())["choices"][0]
    assert choice["kind"] == "float32, wide"
    monkeypatch.setenv("ROCM_ACCEL_PLAN", "rocm-accel-plan.json")
    routes.reset()
    rocm_accel.square(torch.randn(choice["size"] // 16, 16, device=device))
    assert f"plan: {choice['backend']} was the fastest" in routes.reasons("toy")


def test_bench(command):
    code, results = command("bench", "--small", "sample-toy")
    (case,) = results["cases"]
    assert (code, [row["routes"] for row in case["results"]]) == (0, [["toy: host"], ["toy: torch"]])


def test_warmup(command, toy_alone):
    results = command("warmup")[1]
    assert results["failed"] == []
    assert {(step["step"].partition(",")[0], *step["backends"]) for step in results["warmed"]} == {
        ("direct toy: hidden", "torch")
    }

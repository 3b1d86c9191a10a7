import threading
from itertools import product

import pytest
import torch

import rocm_accel
from rocm_accel.cli.main import main
from rocm_accel.routing import child_trial, verdicts

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="plays machines on the CPU")


def test_after_it_no_call_builds(command, in_process, aiter_double, no_child_trial, routes):
    double = aiter_double()
    code, results = command("warmup", "--arch", "gfx942")
    assert (code, results["built"]) == (0, sorted(name for name, _ in double.builds()))
    assert not torch.are_deterministic_algorithms_enabled()

    for dtype, length, packed in product((torch.bfloat16, torch.float16), (9, 200), (False, True)):
        x = torch.randn(1, length, 2, 128, dtype=dtype, requires_grad=True)
        q = rocm_accel.rope(x, x, angles=torch.randn(length, 128))[0]
        q, bounds = (q[0], torch.tensor([0, 4, length])) if packed else (q, None)
        rocm_accel.attention(q, q, q, causal=True, cu_seqlens_q=bounds).sum().backward()
    assert routes.calls("rope") == routes.calls("attention") == {"aiter": 8}
    assert len(double.builds()) == len(results["built"])
    assert command("warmup", "--arch", "gfx942")[1]["built"] == []


def test_two_at_once_build_each_module_once_for_the_named_architecture(aiter_double, monkeypatch, capsys):
    double, codes = aiter_double(), []
    # Without a GPU, a launch would end the process.
    monkeypatch.setenv("AITER_DOUBLE_KERNEL", "aborts")
    monkeypatch.setenv("AITER_DOUBLE_IMPORT", "asks for the GPU")
    monkeypatch.setenv("AITER_DOUBLE_BUILD_SECONDS", "0.1")
    arguments = ["warmup", "--arch", "GFX950", "--skip", "attention"]
    ranks = [threading.Thread(target=lambda: codes.append(main(arguments))) for _ in range(2)]
    for step, rank in product((threading.Thread.start, threading.Thread.join), ranks):
        step(rank)
    names = [name for name, _ in double.builds()]
    assert (codes, len(names), len(set(names))) == ([0, 0], 13, 13)
    assert {module.read_text() for module in double.jit.glob("*.so")} == {"amdhsa--gfx950"}
    assert main(["warmup", "--arch", "gfx942"]) == 1
    assert "was built for gfx950" in capsys.readouterr().out


def test_a_failed_build_is_named_and_the_rest_go_on(command, in_process, aiter_double, monkeypatch):
    aiter_double()
    monkeypatch.setenv("AITER_DOUBLE_KERNEL", "backward-does-not-build")
    code, results = command("warmup", "--arch", "gfx942", "--skip", "attention")
    assert (code, len(results["failed"]), len(results["built"])) == (1, 6, 7)
    assert results["failed"][0] == {
        "step": "rope backward: angles",
        "failure": "RuntimeError: [aiter] build [module_rope_bwd] failed",
    }


def test_on_a_gpu_it_leaves_the_verdicts_too(command, in_process, aiter_double, config_folder, monkeypatch):
    aiter_double()
    monkeypatch.setattr("rocm_accel.cli.warmup._amd_architecture", lambda: "gfx942")
    monkeypatch.setattr(child_trial, "_run_child", lambda *arguments: None)
    code, results = command("warmup", "--skip", "attention", "--model", config_folder())
    assert {"step": "transformers rope: positions by row, 32 tokens", "backends": ["aiter"]} in results[
        "warmed"
    ]
    assert (code, results["failed"]) == (0, [])
    assert list(verdicts.trials_folder().glob("*.json"))


@pytest.mark.parametrize(
    ("version", "arguments", "code", "message"),
    [
        (None, ["--arch", "gfx942"], 1, "Nothing was built. AITER is not installed"),
        ("0.1.20", ["--arch", "gfx803"], 1, "does not build for gfx803"),
        ("0.1.5", ["--arch", "gfx942"], 1, "needs a GPU even to build"),
        ("0.1.20", [], 2, "name one, as with --arch gfx942"),
        ("0.1.20", ["--arch", "gfx942", "--model", "x"], 2, "leave out --model"),
    ],
)
def test_a_dockerfile_cannot_pass_with_nothing_built(
    in_process, aiter_double, capsys, version, arguments, code, message
):
    if version:
        aiter_double(version)
    assert main(["warmup", *arguments]) == code
    assert message in "".join(capsys.readouterr())

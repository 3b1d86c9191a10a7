import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.cli import parser
from rocm_accel.cli.main import main
from rocm_accel.cli.parser import make_parser
from rocm_accel.libraries.aiter import prebuild
from rocm_accel.ops.attention.backends.aiter_hip import AiterAttention
from rocm_accel.routing import child_trial, samples, verdicts

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="plays machines on the CPU")


def only(op):
    return [word for other in registry.OPS if other != op for word in ("--skip", other)]


def test_after_it_no_call_builds(command, in_process, aiter, no_child_trial, routes):
    machine = aiter()
    code, results = command("warmup", "--arch", "gfx942", "--skip", "float16")
    assert (code, results["built"], machine.launches()) == (0, sorted(machine.builds()), [])
    assert not torch.are_deterministic_algorithms_enabled()
    assert not [name for name in results["built"] if "fp16" in name]

    machine.set(broken_builds="*")
    # Vetting would only repeat these calls.
    with mock.patch.object(
        samples, "run_trial", lambda op, name, kind, tiles=(): registry.backend(op, name).prepare(kind)
    ):
        for length, packed, width, causal, dropout, deterministic in product(
            (9, 200), (False, True), (128, 256), (False, True), (0.0, 0.1), (False, True)
        ):
            x = torch.randn(1, length, 1, width, dtype=torch.bfloat16, requires_grad=True)
            q = rocm_accel.rope(x, x, angles=torch.randn(length, width))[0]
            q, bounds = (q[0], torch.tensor([0, 4, length])) if packed else (q, None)
            torch.use_deterministic_algorithms(deterministic)
            try:
                rocm_accel.attention(
                    q, q, q, causal=causal, dropout=dropout, cu_seqlens_q=bounds
                ).sum().backward()
            finally:
                torch.use_deterministic_algorithms(False)
    assert routes.calls("rope") == routes.calls("attention") == {"aiter": 64}
    assert command("warmup", "--arch", "gfx942", *only("rope"))[1]["built"] == []


def test_two_at_once_build_each_module_once_for_the_named_gpu(aiter, capsys):
    machine = aiter(build_seconds=0.3)
    with ThreadPoolExecutor() as ranks:
        codes = list(
            ranks.map(main, [["warmup", "--arch", "Mi355X", "--skip", "float16", *only("rope")]] * 2)
        )
    names = machine.builds()
    assert (codes, len(names)) == ([0, 0], len(set(names)))
    assert {module.read_text().split()[-1] for module in machine.jit.glob("*.so")} == {"amdhsa--gfx950"}
    assert main(["warmup", "--arch", "gfx942"]) == 1
    assert "was built for gfx950" in capsys.readouterr().out


@pytest.fixture
def imported_once(aiter):
    """AITER with its core module built, as in most images."""
    machine = aiter()
    machine.place("module_aiter_enum", "module_aiter_core")
    return machine


def test_a_failed_build_shows_its_error_and_log_and_the_rest_go_on(command, in_process, imported_once):
    imported_once.set(broken_builds="*bwd")
    code, results = command("warmup", "--arch", "gfx942", "--skip", "float16", *only("rope"))
    (row,) = results["failed"]
    error, log = row["failure"].split("\nfull log: ")
    assert (code, error) == (1, "fatal error: 'hip/hip_runtime.h' file not found")
    assert "1 error generated when compiling for gfx942" in Path(log).read_text()
    assert sorted([*results["built"], *row["step"].split()]) == sorted(imported_once.builds())
    assert {name[-3:] for name in results["built"]} == {"fwd"}


def test_when_every_build_fails_it_says_so_once_and_stops(command, in_process, imported_once):
    imported_once.set(broken_builds="*")
    code, results = command("warmup", "--arch", "gfx942")
    (row,) = results["failed"]
    assert (code, row["failure"].count("hip_runtime.h")) == (1, 1)
    assert "the rest of attention was not tried" in row["step"]
    assert by_op(imported_once.builds())["attention"] == 4


def by_op(modules):
    words = {"rope": "rope", "attention": "mha", "norm": "rmsnorm", "glu": "activation"}
    return {op: sum(word in name for name in modules) for op, word in words.items()}


def every_module(release):
    """How many each op has for gfx942."""
    return {
        "rope": 12 if release >= (0, 1, 12) else 2,
        "attention": 52,
        "norm": 2 if release >= (0, 1, 11) else 1,
        "glu": 1,
    }


def test_a_dockerfile_builds_every_ops_modules(command, aiter):
    machine = aiter(has_gpu=False)
    code, results = command("warmup", "--arch", "mi300x")
    assert (code, results["failed"], results["left_out"], machine.launches()) == (0, [], {}, [])
    assert by_op(results["built"]) == every_module(machine.release)


def test_a_module_that_is_opened_with_ctypes_is_built_but_not_run(imported_once):
    """These are the steps that lead to such a kernel, for an AITER that has none."""
    imported_once.place("module_rmsnorm")
    prebuild.load_core()
    reached = []
    with prebuild.without_launching():
        # Main's aiter/ops/rmsnorm.py:110, jit/utils/torch_guard.py:297 and jit/core.py:1370.
        reached += [torch.cuda.current_stream().cuda_stream, torch.empty(1, device="cuda").numel()]
        reached.append(ctypes.CDLL(str(imported_once.jit / "module_rmsnorm.so")))
    assert reached == [0, 1]


def test_a_norm_that_does_not_compile_is_named(command, in_process, imported_once):
    """From 0.1.18 that build starts in AITER's ctypes path."""
    imported_once.set(broken_builds="module_rmsnorm")
    code, results = command("warmup", "--arch", "gfx942", "--skip", "rope", "--skip", "attention")
    assert (code, [row["step"] for row in results["failed"]]) == (1, ["module_rmsnorm"])
    assert "module_activation" in results["built"]


@pytest.mark.parametrize("fault", ["error", "compiler"])
def test_one_ops_failures_stop_only_that_op(command, in_process, imported_once, monkeypatch, fault):
    if fault == "error":
        monkeypatch.setattr(AiterAttention, "prepare", mock.Mock(side_effect=TypeError("another signature")))
    else:
        imported_once.set(broken_builds="*mha*")
    code, results = command("warmup", "--arch", "gfx942")
    (row,) = results["failed"]
    assert (code, len(row["step"].splitlines())) == (1, 5)
    assert row["step"].endswith("the rest of attention was not tried")
    assert by_op(results["built"]) == {**every_module(imported_once.release), "attention": 0}


@pytest.mark.parametrize(
    ("architecture", "has_ck", "reason"),
    [("gfx1100", "1", "has no backward for gfx1100"), ("gfx942", "0", "ENABLE_CK=0")],
)
def test_attention_is_not_built_where_it_could_not_run(
    in_process, aiter, monkeypatch, capsys, architecture, has_ck, reason
):
    machine = aiter(architecture=architecture)
    prebuild.load_core()
    monkeypatch.setenv("ENABLE_CK", has_ck)
    assert main(["warmup", "--arch", architecture]) == 0
    assert re.search(f"Left out attention: .*{reason}", capsys.readouterr().out)
    assert by_op(machine.builds()) == {**every_module(machine.release), "attention": 0}


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("MI300X", "gfx942"),
        ("AMD Instinct MI250X", "gfx90a"),
        ("RX 7900 XTX", "gfx1100"),
        (" GFX950", "gfx950"),
    ],
)
def test_the_names_of_gpus(name, architecture):
    assert parser._architecture(name) == architecture


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("AMD Instinct MI300X VF", "gfx942"),
        ("AMD Instinct MI250X/MI250", "gfx90a"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("AMD Radeon RX 7800 XT", "gfx1101"),
        ("Radeon 8060S Graphics", "gfx1151"),
    ],
)
def test_names_that_rocm_prints(name, architecture):
    assert make_parser().parse_args(["warmup", "--arch", name]).arch == architecture


def test_an_unknown_gpu(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["warmup", "--arch", "h100"])
    assert "'h100' is not one AMD GPU, such as mi300x or gfx942" in capsys.readouterr().err


def test_on_a_gpu_it_leaves_the_verdicts_too(command, in_process, aiter, config_folder, monkeypatch):
    aiter()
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
        ("0.1.20", [], 2, "name one, as with --arch gfx942"),
        ("0.1.20", ["--arch", "gfx942", "--model", "x"], 2, "leave out --model"),
    ],
)
def test_a_dockerfile_cannot_pass_with_nothing_built(
    in_process, aiter, capsys, version, arguments, code, message
):
    if version:
        aiter(version)
    assert main(["warmup", *arguments]) == code
    assert message in "".join(capsys.readouterr())

import os
import re
import shlex
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from rocm_accel import registry
from rocm_accel.cli import verify
from rocm_accel.cli.doctor import display, probing, system
from rocm_accel.cli.main import main
from rocm_accel.measuring.workloads import megatron, replay
from rocm_accel.routing import verdicts
from rocm_accel.routing.machine import describe
from rocm_accel.system.child_process import Child
from tests.doubles.rocm import Build
from tests.support import run_python

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="plays machines on the CPU")


@pytest.fixture
def doctor(command, in_process):
    def run(*arguments):
        code, results = command("doctor", *arguments)
        findings = {f["code"]: f"{f['message']} -> {f['remedy']}" for f in results["findings"]}
        assert code == any(finding["severity"] == "problem" for finding in results["findings"])
        backends = {(row["op"], row["backend"]): row for row in results["backends"]}
        return {**results, "code": code, "findings": findings, "backends": backends}

    return run


@pytest.fixture
def driver_knows(monkeypatch, tmp_path):
    def install(*versions, rocm="7.0.2-56"):
        for number, version in enumerate((0, *versions)):
            (node := tmp_path / "nodes" / str(number)).mkdir(parents=True)
            (node / "properties").write_text(f"cpu_cores_count 0\ngfx_target_version {version}\n")
        (tmp_path / "rocm/.info").mkdir(parents=True)
        (tmp_path / "rocm/.info/version").write_text(rocm)
        monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
        monkeypatch.setattr(system, "_TOPOLOGY", tmp_path / "nodes")

    return install


def test_a_healthy_machine(doctor, rocm, driver_knows, capsys):
    rocm("2.13")
    driver_knows(90402)
    results = doctor()
    assert (results["code"], list(results["findings"])) == (0, ["no-aiter"])
    assert "git clone --recursive https://github.com/ROCm/aiter" in results["findings"]["no-aiter"]
    assert "AITER_USE_SYSTEM_TRITON=1 pip install" in results["findings"]["no-aiter"]
    assert results["gpu"]["architecture"] == "gfx942"
    assert [results["versions"][name] for name in ("rocm", "hip", "aotriton")] == ["7.0.2", "7.0", "0.12.0"]
    assert results["hosts"]["transformers"]["state"] == results["hosts"]["peft"]["state"] == "usable"
    assert results["hosts"]["peft"]["version"]
    assert results["backends"]["attention", "aotriton"]["state"] == "usable"
    assert "AITER is not installed" in results["backends"]["attention", "aiter"]["reason"]
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.endswith("No problem found.\n")


@pytest.mark.parametrize(
    ("name", "architecture", "shown"),
    [("MI300X", "gfx942", "MI300X gfx942"), ("NVIDIA H100", "nvidia h100", "NVIDIA H100")],
)
def test_a_gpu_is_named_once(name, architecture, shown):
    results = {"versions": {}, "hosts": {}, "backends": [], "model": None, "findings": []}
    text = display.format_results(
        {**results, "gpu": {"name": name, "architecture": architecture, "count": 1}}
    )
    assert text.splitlines()[0].split(maxsplit=1) == ["GPU", f"1 x {shown}"]


def test_no_amd_gpu_is_a_problem_unless_routing_anywhere(doctor, monkeypatch):
    assert "no-amd-gpu" in doctor()["findings"]
    monkeypatch.setenv("ROCM_ACCEL_ANYWHERE", "1")
    assert doctor()["code"] == 0


def test_a_cuda_torch_on_an_amd_machine(doctor, driver_knows, monkeypatch):
    driver_knows(90010, 90010)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    results = doctor()
    assert "has a gfx90a, but its torch is a CUDA build" in results["findings"]["wrong-torch"]
    assert (results["code"], results["gpu"]["count"]) == (1, 2)


def test_a_container_without_the_device(doctor, driver_knows, monkeypatch, tmp_path):
    driver_knows(120001)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(system, "_DRIVER", tmp_path / "kfd")
    assert "gfx1201 -> " in (finding := doctor()["findings"]["gpu-hidden"])
    assert "--device=/dev/kfd" in finding


@pytest.mark.parametrize(("version", "is_old"), [("6.2.2-116", True), ("6.2.4", False), ("6.10.0", False)])
def test_old_firmware_on_gfx1100(doctor, driver_knows, version, is_old):
    driver_knows(110000, rocm=version)
    assert ("old-firmware" in doctor()["findings"]) == is_old


def test_the_wrong_packages(doctor, monkeypatch, tmp_path):
    for name in ("aiter", "apex"):
        (tmp_path / "site" / name).mkdir(parents=True)
        (tmp_path / "site" / name / "__init__.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path / "site")
    findings = doctor()["findings"]
    assert "-> pip uninstall aiter" in findings["wrong-aiter"]
    assert "-> pip uninstall apex" in findings["wrong-apex"]


def test_unbuilt_modules_are_built_by_the_remedy_and_not_by_looking(doctor, aiter):
    machine = aiter()
    machine.place("module_aiter_core", "module_rope_general_fwd")
    results = doctor()
    assert results["findings"]["aiter-unbuilt"].endswith("-> run rocm-accel warmup")
    assert "run rocm-accel warmup" in results["backends"]["rope", "aiter"]["reason"]
    assert machine.builds() == []
    assert main(["warmup", "--arch", "gfx942", "--skip", "float16"]) == 0
    assert "aiter-unbuilt" not in doctor()["findings"]


def test_a_stale_lock_but_not_a_live_one(doctor, aiter):
    folder = aiter("0.1.9").jit / "build"
    (folder / "lock_module_rope_bwd").touch()
    assert "stale-lock" not in doctor()["findings"]
    os.utime(folder / "lock_module_rope_bwd", (time.time() - 3600,) * 2)
    assert str(folder / "lock_module_rope_bwd") in doctor()["findings"]["stale-lock"]
    (folder / "lock_module_rope_bwd").unlink()
    assert "stale-lock" not in doctor()["findings"]


#: Up to 0.1.7.post2, then up to 0.1.20, and as resolve_config_dir finds it at commit 6de800e2.
CONFIGS = ("MI300X-MHA-DEFAULT.json", "gfx942-MHA-DEFAULT.json", "gfx942/triton/attention/mha/DEFAULT.json")


@pytest.mark.parametrize(
    ("config", "architecture", "is_missing"),
    [
        *((config, "gfx942", False) for config in CONFIGS),
        *((config, "gfx90a", True) for config in CONFIGS),
        ("a layout/that we do not know.json", "gfx90a", False),
    ],
)
def test_a_missing_attention_config(doctor, aiter, config, architecture, is_missing):
    package = aiter(architecture=architecture).package
    # The machine's folders are links into the real AITER.
    rope = (package / "ops/rope.py").resolve()
    (package / "ops").unlink()
    (package / "ops/triton/configs" / config).parent.mkdir(parents=True)
    (package / "ops/triton/configs" / config).touch()
    (package / "ops/rope.py").symlink_to(rope)
    finding = doctor()["findings"].get("no-attention-config")
    assert finding is None if not is_missing else "no config for gfx90a, only for gfx942" in finding


def test_a_radeon_is_not_told_to_build_attention(doctor, aiter):
    aiter(architecture="gfx1201")
    assert "modules for rope, norm, glu are not built" in doctor()["findings"]["aiter-unbuilt"]


def test_what_cannot_be_read_is_unknown(in_process, aiter, monkeypatch, tmp_path, capsys):
    (aiter().package / "_version.py").write_text("")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    main(["doctor"])
    output = capsys.readouterr().out
    lines = [line.split() for line in output.splitlines()]
    assert all([name, "unknown"] in lines for name in ("aiter", "rocm", "aotriton"))
    assert "None" not in output


@pytest.mark.parametrize(
    ("host_source", "reason"),
    [
        ("import broken_vision", "(RuntimeError: no such operator): reinstall broken_vision"),
        (
            "try: import broken_vision\nexcept Exception as error: raise ImportError('a model') from error",
            "inside broken_vision (RuntimeError: no such operator)",
        ),
        ("import absent_helper", "install the version of absent_helper that it needs"),
        ("raise ValueError('its own')", "importing it failed (ValueError: its own): reinstall it"),
    ],
)
def test_the_package_that_broke_a_host_is_named(in_process, monkeypatch, tmp_path, host_source, reason):
    (tmp_path / "some_host.py").write_text(host_source)
    (tmp_path / "broken_vision.py").write_text("raise RuntimeError('no such operator')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(probing._ENTRIES, "some_host", "some_host")
    row = probing.host_row(Child(), "some_host", {"state": "waiting"})
    assert row["state"] == "broken"
    assert reason in row["reason"]


def test_images_for_another_architecture_then_none(doctor, rocm):
    images = rocm("2.13").images
    other = images.rename(images.with_name("amd-gfx90a"))
    assert "aotriton.images has no kernels for gfx942" in doctor()["findings"]["aotriton-images"]
    other.rmdir()
    other.parent.rmdir()
    results = doctor()
    assert "aotriton.images is missing" in results["findings"]["aotriton-images"]
    assert (results["code"], results["backends"]["attention", "aotriton"]["state"]) == (1, "unusable")


def test_an_experimental_architecture_is_named_and_not_switched_on(doctor, rocm):
    rocm(Build((2, 11), (0, 11, 2), "gfx1151")).selector_accepts = False
    switch = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
    assert f"set {switch}=1" in doctor()["findings"]["experimental-architecture"]
    assert switch not in os.environ


def test_torch_prefers_ck(doctor, rocm):
    rocm("2.13").library = "Ck"
    results = doctor()
    assert "unset TORCH_ROCM_FA_PREFER_CK" in results["findings"]["prefers-ck"]
    assert results["backends"]["attention", "aotriton"]["state"] == "unusable"


@pytest.mark.filterwarnings("ignore:.*is barred")
def test_a_kernel_that_writes_nothing(doctor, rocm):
    rocm("2.13").writes_nothing = True
    assert "aotriton failed: failed vetting: the output is off" in doctor()["findings"]["backend-failed"]


def test_a_torch_built_for_another_gpu_hides_no_other_finding(doctor, rocm, monkeypatch):
    rocm("2.13").library = "Ck"
    monkeypatch.setattr(
        torch, "randn", mock.Mock(side_effect=RuntimeError("HIP error: invalid device function"))
    )
    findings = doctor()["findings"]
    assert "cannot run its own kernels on gfx942: RuntimeError: HIP error" in findings["torch-broken"]
    assert "prefers-ck" in findings


def test_following_the_remedy_renews_a_foreign_plan(doctor, monkeypatch, config_folder):
    Path("my plan.json").write_text('{"format_version": 1, "machine": {"torch": "2.5"}, "choices": []}')
    monkeypatch.setenv("ROCM_ACCEL_PLAN", "my plan.json")
    monkeypatch.setattr(registry, "OPS", {"norm": registry.OPS["norm"]})
    for module in (megatron, replay):
        monkeypatch.setattr(module, "workloads", lambda *_: [])
    remedy = doctor()["findings"]["foreign-plan"].partition("-> run rocm-accel ")[2]
    assert main(shlex.split(remedy)) == 0
    assert "foreign-plan" not in doctor()["findings"]


def test_following_the_remedy_clears_a_barred_back_end(doctor, typical_cases_only, monkeypatch):
    monkeypatch.setattr(registry, "OPS", {"rope": registry.OPS["rope"]})
    monkeypatch.setattr(verify, "DTYPES", ("float32",))
    # Verify tries this back end only when it is named. Its own kernels would take the interpreter minutes.
    monkeypatch.setitem(registry._backends, ("rope", "hub"), registry.backend("rope", "torch"))
    name = "rope on hub: float32, heads to 128, bhsd, two tensors"
    verdicts.update_verify_failures(describe(torch.device("cpu")), {name: "wrong"})
    remedy = re.search("rocm-accel (.*) clears them", doctor()["findings"]["barred"])[1]
    assert main(shlex.split(remedy)) == 0
    assert "barred" not in doctor()["findings"]


def test_a_bad_setting_is_a_finding(doctor, monkeypatch):
    monkeypatch.setenv("ROCM_ACCEL_PLAN", "nowhere.json")
    assert "ROCM_ACCEL_PLAN='nowhere.json': there is no such file" in doctor()["findings"]["bad-setting"]


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("raise ImportError('liblzma.so.5: cannot open shared object file')", "liblzma-missing", "liblzma5"),
        ("import os; os.abort()", "torch-broken", "the process ended (Aborted)"),
    ],
)
def test_it_answers_when_torch_cannot_be_imported(tmp_path, source, code, words):
    (tmp_path / "torch.py").write_text(source)
    program = "import sys; from rocm_accel.cli.main import main; sys.exit(main(['doctor']))"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = run_python(program, check=False, PYTHONPATH=path)
    assert (result.returncode, result.stderr) == (1, "")
    assert f"PROBLEM [{code}]" in result.stdout
    assert words in result.stdout
    assert "no-aiter" in result.stdout


@pytest.mark.parametrize(
    ("model_type", "changes", "backend", "reason"),
    [
        ("llama", {}, "torch", "aiter: needs an AMD GPU"),
        ("gpt_oss", {"num_local_experts": 4}, "torch", ""),
        ("gemma2", {}, "host", "soft cap"),
    ],
)
def test_a_model_from_its_config_alone(doctor, config_folder, model_type, changes, backend, reason):
    model = doctor("--model", config_folder(model_type, **changes))["model"]
    assert (model["type"], model["notes"]) == (model_type, [])
    assert {call["backend"] for call in model["calls"] if call["op"] == "rope"} == {"torch"}
    assert {call["backend"] for call in model["calls"] if call["op"] in model["untraced"]} == {"torch"}
    assert {"norm", "glu", "loss"} <= set(model["untraced"])
    calls = [call for call in model["calls"] if call["op"] == "attention"]
    assert {call["backend"] for call in calls} == {backend}
    assert all(reason in " ".join(call["reasons"]) for call in calls)
    assert any("window of" in call["case"] for call in calls) == (model_type != "llama")


def test_a_model_as_text_and_one_that_is_not_there(in_process, config_folder, capsys):
    main(["doctor", "--model", str(config_folder("gpt2"))])
    output = capsys.readouterr().out
    assert "no RoPE is routed" in output
    assert ["attention", "padded", "32,", "128", "torch"] in [
        line.split()[:5] for line in output.splitlines()
    ]
    assert main(["doctor", "--model", "./no such folder"]) == 2
    assert "cannot load './no such folder'" in capsys.readouterr().err

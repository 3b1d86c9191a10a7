"""The wheel, installed on its own and used from outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from rocm_accel import registry
from tests.patches import trees
from tests.support import ROOT

pytestmark = pytest.mark.network


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command of an environment that has our wheel and its requirements, but no torch."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    venv.create(folder)
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin/python",
        "install",
        "--no-compile",
        *folder.glob("*.whl"),
    ]
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(install, check=True, capture_output=True, env=clean)

    def run(program, *arguments, **variables):
        command = [folder / "bin" / program, *arguments]
        return subprocess.run(command, cwd=folder, env={**clean, **variables}, capture_output=True, text=True)

    return run


def test_it_brings_no_torch_and_says_how_to_get_one(run):
    result = run("rocm-accel", "demo")
    assert result.returncode == 2
    assert "demo needs torch: install the build for your GPU" in result.stderr


def test_enable_without_any_host(run):
    code = "import rocm_accel; print({h['state'] for h in rocm_accel.enable().to_dict()['hosts'].values()})"
    assert run("python", "-c", code).stdout == "{'absent'}\n"


@pytest.mark.parametrize("switch", ["ROCM_ACCEL", "NVTE_USE_AITER_ROPE"])
@pytest.mark.parametrize(("value", "loaded"), [("", False), ("1", True)])
def test_the_start_up_hook_costs_nothing_unless_asked_for(run, switch, value, loaded):
    result = run("python", "-c", "import sys; print('rocm_accel' in sys.modules)", **{switch: value})
    assert (result.stdout, result.stderr) == (f"{loaded}\n", "")


def test_the_switch_of_transformer_engine_reaches_spawned_workers(run, tmp_path):
    for host in ("transformer_engine", "transformers"):
        (tmp_path / f"{host}.py").write_text("raise AssertionError('imported at start-up')")
    (tmp_path / "train.py").write_text("""
import multiprocessing, sys

def states():
    return [host["state"] for host in sys.modules["rocm_accel"].report().to_dict()["hosts"].values()]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(states))
""")
    states = run("python", tmp_path / "train.py", NVTE_USE_AITER_ROPE="1").stdout
    assert states == "off absent waiting absent absent absent\n"


def test_the_start_up_hook_waits_for_a_requirement_in_a_later_folder(run, tmp_path):
    packages = Path(run("python", "-c", "import site; print(site.getsitepackages()[0])").stdout.strip())
    (packages / "wrapt").rename(tmp_path / "wrapt")
    (packages / "zz_later.pth").write_text(f"{tmp_path}\n")
    code = "import rocm_accel; print(rocm_accel.control.ADAPTERS['apex']._patches['rope'].active)"
    result = run("python", "-c", code, ROCM_ACCEL="1")
    (tmp_path / "wrapt").rename(packages / "wrapt")
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_a_bad_switch_at_start_up_is_one_line(run):
    result = run("python", "-c", "pass", ROCM_ACCEL="maybe")
    assert result.stderr.startswith("rocm_accel is not enabled: ROCM_ACCEL='maybe' is not a switch")
    assert "Traceback" not in result.stderr


def test_doctor_answers_without_torch(run):
    result = run("rocm-accel", "doctor")
    assert (result.returncode, result.stderr) == (1, "")
    assert "No module named 'torch'" in result.stdout


@pytest.fixture
def with_hosts(run, tmp_path):
    """The command, with this environment's torch and transformers in reach. Gives its JSON."""
    folders = [*(p for p in sys.path if p.endswith("-packages")), sysconfig.get_path("purelib")]
    variables = {"PYTHONPATH": os.pathsep.join(folders), "XDG_CACHE_HOME": str(tmp_path)}
    variables |= {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1", "ROCM_ACCEL_ANYWHERE": "1"}

    def command(name, *arguments):
        result = run("rocm-accel", name, "--json", *arguments, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "\r" not in result.stderr, "a progress bar went into a pipe"
        return json.loads(result.stdout or result.stderr[result.stderr.index("{\n") :])

    return command


def test_doctor(with_hosts):
    results = with_hosts("doctor")
    assert results["hosts"]["transformers"]["state"] == "usable"
    assert {row["op"] for row in results["backends"] if row["state"] == "usable"} == set(registry.OPS)


def test_verify(with_hosts):
    rows = with_hosts("verify", "--small", "--backend", "torch")["rows"]
    assert sum(row["status"] == "passed" for row in rows) > 100


def test_bench(with_hosts, tmp_path):
    with_hosts("bench", "--small", "rope-sbhd-8x128-forward", "--plot", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_warmup_tune_and_an_unchanged_script_on_two_ranks(with_hosts, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    (tmp_path / "train.py").write_text(f"""
import torch, transformers
config = transformers.AutoConfig.from_pretrained({str(tmp_path)!r})
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
transformers.LlamaModel(config).to(device, dtype)(torch.ones(2, 16, dtype=torch.long, device=device))
""")
    assert with_hosts("warmup", "--model", tmp_path)["warmed"]
    with_hosts("tune", "--small", "--model", tmp_path, "--out", tmp_path / "plan.json")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    report = with_hosts("run", "--plan", tmp_path / "plan.json", *torchrun, tmp_path / "train.py")
    assert report["hosts"]["transformers"]["state"] == "patched"
    assert [(route["op"], route["calls"], route["reasons"][0][:5]) for route in report["routes"]] == [
        ("attention", 2, "plan:"),
        ("glu", 2, "plan:"),
        ("norm", 6, "plan:"),
        ("rope", 2, "plan:"),
    ]


def test_the_wheel_holds_the_patches_and_not_their_sources(run):
    packages = Path(run("python", "-c", "import site; print(site.getsitepackages()[0])").stdout.strip())
    series, clone = packages / "rocm_accel/cli/patch/series", ROOT / "patches"
    installed = {path.relative_to(series): path.read_bytes() for path in series.rglob("*") if path.is_file()}
    assert installed == {path.relative_to(clone): path.read_bytes() for path in clone.glob("*/*.patch")} != {}
    assert not (packages / "patches").exists()


def test_patch_needs_neither_torch_nor_the_clone(run, tmp_path):
    before = trees.snapshot(trees.sketch(tmp_path, "apex"))
    assert run("rocm-accel", "patch", "apply", tmp_path).stdout.endswith("Applied.\n")
    assert (tmp_path / "apex/transformer/functional/fused_rope_aiter.py").is_file()
    assert run("rocm-accel", "patch", "revert", tmp_path).returncode == 0
    assert trees.snapshot(tmp_path) == before

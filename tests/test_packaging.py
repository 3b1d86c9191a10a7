"""The wheel, installed on its own and used from outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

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
    assert run("python", tmp_path / "train.py", NVTE_USE_AITER_ROPE="1").stdout == "off waiting absent\n"


def test_the_start_up_hook_waits_for_a_requirement_in_a_later_folder(run, tmp_path):
    packages = Path(run("python", "-c", "import site; print(site.getsitepackages()[0])").stdout.strip())
    (packages / "wrapt").rename(tmp_path / "wrapt")
    (packages / "zz_later.pth").write_text(f"{tmp_path}\n")
    code = "import rocm_accel; print(rocm_accel._control._hosts.ADAPTERS['apex']._patches.active)"
    result = run("python", "-c", code, ROCM_ACCEL="1")
    (tmp_path / "wrapt").rename(packages / "wrapt")
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_a_bad_switch_at_start_up_is_one_line(run):
    result = run("python", "-c", "pass", ROCM_ACCEL="maybe")
    assert result.stderr.startswith("rocm_accel is not enabled: ROCM_ACCEL='maybe' is not a switch")
    assert "Traceback" not in result.stderr


def test_an_unchanged_script_is_routed_by_the_variable_alone(run):
    script = """
import torch, transformers
config = transformers.LlamaConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
transformers.LlamaModel(config)(torch.ones(1, 3, dtype=torch.long))
"""
    variables = {
        "ROCM_ACCEL": "1",
        "ROCM_ACCEL_ANYWHERE": "1",
        "ROCM_ACCEL_REPORT": "1",
        "ROCM_ACCEL_ROPE": "torch",
    }
    hosts = os.pathsep.join(
        [*(p for p in sys.path if p.endswith("site-packages")), sysconfig.get_path("purelib")]
    )
    rows = [
        line.split()[:4]
        for line in run("python", "-c", script, PYTHONPATH=hosts, **variables).stderr.splitlines()
    ]
    assert ["transformers", "rope", "torch", "1"] in rows
    assert ["transformers", "attention", "torch", "1"] in rows


def test_patch_needs_neither_torch_nor_the_clone(run, tmp_path):
    before = trees.snapshot(trees.sketch(tmp_path, "apex"))
    assert run("rocm-accel", "patch", "apply", tmp_path).stdout.endswith("Applied.\n")
    assert (tmp_path / "apex/transformer/functional/aiter_rope/__init__.py").is_file()
    assert run("rocm-accel", "patch", "revert", tmp_path).returncode == 0
    assert trees.snapshot(tmp_path) == before

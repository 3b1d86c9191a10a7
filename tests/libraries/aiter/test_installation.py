"""Finding AITER, and surviving it: every trial here runs in a real child process."""

import importlib
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rocm_accel
from rocm_accel.libraries.aiter import builds, installation
from rocm_accel.libraries.aiter.installation import Trait
from rocm_accel.ops import rope
from rocm_accel.reporting.reasons import Code, Reason
from rocm_accel.routing import child_trial, verdicts
from tests import formulas, real_aiter
from tests.doubles.aiter_machine import ROUNDS
from tests.support import assert_near, run_python

CORE = ("module_aiter_enum", "module_aiter_core")
X, ANGLES = torch.randn(2, 3, 2, 8), torch.randn(3, 8)
pytestmark = pytest.mark.filterwarnings("ignore:.*is barred")


@pytest.fixture
def outcome(routes, monkeypatch):
    """Rotates as a new process would, checks the result, and gives AITER's reason or None if it ran."""
    monkeypatch.setattr(rope, "OP", rope.OP._replace(only_when_named=("triton", "aiter-triton", "hub")))

    def rotate(rope="aiter,torch"):
        routes.reset()
        verdicts.in_process.clear()
        rocm_accel.enable(hosts=[], rope=rope)
        expected = formulas.rotate(X, ANGLES.cos()[:, None], ANGLES.sin()[:, None])
        assert_near([rocm_accel.rope(X, angles=ANGLES)], [expected], 1e-6)
        return (
            None if routes.calls("rope") == {rope.partition(",")[0] or "aiter": 1} else routes.reasons("rope")
        )

    return rotate


@pytest.fixture
def children(monkeypatch):
    started, run_child = [], child_trial._run_child
    monkeypatch.setattr(child_trial, "_run_child", lambda *args: started.append(1) or run_child(*args))
    return started


@pytest.mark.parametrize(
    ("version_file", "distribution", "version"),
    [
        ("__version__ = version = '0.1.12.post2'", None, "0.1.12.post2"),
        (None, "aiter-0.1.5", "0.1.5"),
        (None, "amd_aiter-0.1.8", "0.1.8"),
        (None, None, "None"),
        ('__version__ = "0.1.0"', None, "None"),
    ],
)
def test_it_is_found_without_importing_it(aiter, version_file, distribution, version):
    folder = aiter().package
    (folder / "_version.py").write_text(version_file) if version_file else (folder / "_version.py").unlink()
    for real in folder.parent.glob("*.dist-info"):
        real.unlink()
    if distribution:
        (metadata := folder.with_name(f"{distribution}.dist-info")).mkdir()
        (metadata / "METADATA").write_text("Name: {}\nVersion: {}\n".format(*distribution.split("-")))
    install = installation.find()
    assert (install.folder, str(install.version)) == (folder, version)
    assert version != "None" or (install.has(Trait(until=(0, 1, 6))) and install.has(Trait(since=(9,))))
    assert "aiter" not in sys.modules


def test_the_unrelated_package_and_an_old_one(aiter, outcome):
    folder = aiter("0.1.4").package
    assert "AITER 0.1.4 is too old: upgrade" in outcome()
    (folder / "_version.py").write_text("__version__ = '0.13.20191203'")
    (folder / "jit/core.py").unlink()
    assert "an unrelated one: pip uninstall aiter" in outcome()
    assert "aiter" not in sys.modules


@pytest.mark.parametrize(
    ("source", "settings", "reason"),
    [
        ("raise RuntimeError('no rocminfo')", {}, "it raised RuntimeError: no rocminfo"),
        ("import time; time.sleep(120)", {}, "did not finish in 4 s"),
        (
            None,
            {"prebuilt": ROUNDS, "faults": {"*bwd*": "aborts"}},
            r"child process \(Aborted: Memory access",
        ),
        (
            None,
            {"broken_builds": "*bwd"},
            r"bwd did not build \(fatal error: 'hip/hip_runtime.h' file not found\): see the full log, /",
        ),
    ],
)
def test_the_parent_survives_warns_once_and_remembers(
    aiter, outcome, children, monkeypatch, source, settings, reason
):
    machine = aiter(**settings)
    if source:
        machine.break_import(source)
    monkeypatch.setenv("ROCM_ACCEL_BUILD_TIMEOUT", "4" if "finish" in reason else "")
    with pytest.warns(RuntimeWarning, match=f"'aiter' is barred.*{reason}") as warned:
        assert all(re.search(reason, outcome()) for _ in range(2))
    assert (len(warned), len(children)) == (1, 1)
    assert "aiter" not in sys.modules


@pytest.mark.skipif(
    not real_aiter.FOLDER.is_dir() or bool(torch.version.hip), reason="needs AITER without ROCm"
)
def test_the_real_aiter_cannot_be_imported_here(fresh_backends, outcome, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(real_aiter.FOLDER.parent)
    monkeypatch.setenv("AITER_JIT_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "in a trial's child process" in outcome("aiter-triton,torch")
    assert "aiter" not in sys.modules


def test_only_naming_it_starts_a_build(aiter, outcome, children, capsys, monkeypatch):
    machine = aiter()
    machine.place(*CORE)
    assert "its kernels are not built: run rocm-accel warmup" in outcome("")
    assert not children
    # These look like the modules that the call needs, but are not.
    machine.place("module_rope_other_fwd", "module_rope_other_bwd")
    assert re.search("module_rope_.*_fwd is not built", outcome(""))
    assert (machine.builds(), capsys.readouterr().err) == ([], "")

    assert outcome() is None
    assert "builds what it lacks (for at most 3600 s)" in capsys.readouterr().err
    assert [name[-3:] for name in machine.builds()] == ["fwd", "bwd"]
    assert outcome("") is None
    assert len(children) == 2
    monkeypatch.setenv("AITER_REBUILD", "1")
    assert "AITER_REBUILD would start a build: unset it" in outcome("")
    monkeypatch.delenv("AITER_REBUILD")
    assert outcome("") is None


ONE_RANK = """
    import torch, rocm_accel
    rocm_accel.enable(hosts=[], rope="aiter", strict=True)
    rocm_accel.rope(torch.ones(1, 1, 1, 64), angles=torch.ones(1, 64))
    print(rocm_accel.report().to_dict()["routes"][0]["backend"])
"""


def test_two_ranks_build_once(aiter):
    machine = aiter(build_seconds=1)
    with ThreadPoolExecutor() as ranks:
        answers = ranks.map(lambda _: run_python(ONE_RANK).stdout.split()[-1], range(2))
    assert list(answers) == ["aiter"] * 2
    assert len(machine.builds()) == len(set(machine.builds())) == 3


def test_stale_locks_are_named_and_kept_and_deleting_them_helps(aiter, outcome):
    machine = aiter()
    (core,) = set(CORE) & json.loads((machine.jit / "optCompilerConfig.json").read_text()).keys()
    locks = machine.jit / f"build/lock_{core}", machine.jit / f"build/{core}/build/lock"
    locks[1].parent.mkdir(parents=True)
    for path in (*locks, locks[1].parent):
        path.touch()
        os.utime(path, (time.time() - builds.STALE_SECONDS + 5,) * 2)
    assert f"looks stale; if no job is building, delete {locks[0]} and {locks[1]}" in outcome()
    for lock in locks:
        lock.unlink()
    assert outcome() is None


def test_a_child_out_of_memory_bars_nothing(aiter, outcome):
    aiter().break_import("raise RuntimeError('HIP error: out of memory')")
    with pytest.raises(torch.OutOfMemoryError, match="in a child process"):
        outcome()
    assert not verdicts.in_process
    assert not list(verdicts.trials_folder().glob("*.json"))


def test_a_child_does_not_outlive_its_parent(aiter):
    machine = aiter(build_seconds=120)
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(ONE_RANK)]) as parent:
        eventually(machine.builds)
        parent.kill()
    eventually(lambda: not list(machine.jit.glob("build/lock*")))
    assert not list(machine.jit.glob("*.so"))


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_build_that_overruns_leaves_no_lock(aiter, outcome, monkeypatch):
    machine = aiter(build_seconds=200)
    monkeypatch.setenv("ROCM_ACCEL_BUILD_TIMEOUT", "25")
    assert "ROCM_ACCEL_BUILD_TIMEOUT gives a build longer" in outcome()
    assert machine.builds()
    assert not list(machine.jit.glob("build/lock*"))
    machine.set(build_seconds=0)
    monkeypatch.setenv("ROCM_ACCEL_BUILD_TIMEOUT", "300")
    assert outcome() is None


def test_a_bad_time_limit_is_named(aiter, outcome, monkeypatch):
    aiter()
    monkeypatch.setenv("ROCM_ACCEL_BUILD_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="ROCM_ACCEL_BUILD_TIMEOUT='soon' is not a positive number"):
        outcome()


def test_a_damaged_or_unwritable_cache_costs_only_time(aiter, outcome, children, monkeypatch, tmp_path):
    aiter(prebuilt=ROUNDS)
    # Only the number of trials matters here.
    monkeypatch.setattr(child_trial, "_run_child", lambda *args: children.append(1))
    assert outcome("") is None
    (entry,) = verdicts.trials_folder().glob("*.json")
    entry.write_bytes(entry.read_bytes()[:40])
    assert outcome("") is outcome("") is None
    assert len(children) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    assert outcome("") is None
    assert len(children) == 3


@pytest.mark.parametrize(
    "damage", [b"", b"\xff\xfe", b"[]", b"[" * 10**5, b'{"failure": 3}', b'{"format_version": 2}']
)
def test_any_damaged_entry_reads_as_absent(fresh_backends, damage):
    verdicts.write_trial(["key"], failure := Reason(Code.FAILED, "aborts", "rebuild it"))
    assert verdicts.read_trial(["key"]) == (True, failure)
    (entry,) = verdicts.trials_folder().iterdir()
    entry.write_bytes(damage)
    assert verdicts.read_trial(["key"]) == (False, None)


def test_a_module_that_another_rank_has_just_finished_is_not_built_again(aiter):
    machine = aiter()
    machine.place(*CORE)
    builds.guard(installation.find(), True)
    core = importlib.import_module("aiter").jit.core
    machine.place("module_rope_general_fwd")
    core.build_module("module_rope_general_fwd")
    assert machine.builds() == []

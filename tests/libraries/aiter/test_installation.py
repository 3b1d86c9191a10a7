"""Finding AITER, and surviving it: every trial here runs in a real child process."""

import os
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch

import rocm_accel
from rocm_accel.libraries.aiter import builds, installation
from rocm_accel.libraries.aiter.installation import Trait
from rocm_accel.ops import rope
from rocm_accel.reasons import Code, Reason
from rocm_accel.routing import child_trial, verdicts
from tests import formulas, real_aiter
from tests.support import ROOT, assert_near, run_python

X, ANGLES = torch.randn(2, 3, 2, 8), torch.randn(3, 8)
BUILT = ("module_aiter_core", "module_rope_fwd", "module_rope_bwd")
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
def test_it_is_found_without_importing_it(aiter_double, version_file, distribution, version):
    folder = aiter_double().folder
    (folder / "_version.py").write_text(version_file) if version_file else (folder / "_version.py").unlink()
    if distribution:
        (metadata := folder.with_name(f"{distribution}.dist-info")).mkdir()
        (metadata / "METADATA").write_text("Name: {}\nVersion: {}\n".format(*distribution.split("-")))
    install = installation.find()
    assert (install.folder, str(install.version)) == (folder, version)
    assert version != "None" or all(map(install.has, Trait))
    assert "aiter" not in sys.modules


def test_the_unrelated_package_and_an_old_one(aiter_double, outcome):
    folder = aiter_double("0.1.4").folder
    assert "AITER 0.1.4 is too old: upgrade" in outcome()
    (folder / "_version.py").write_text("__version__ = '0.13.20191203'")
    (folder / "jit/core.py").unlink()
    assert "an unrelated one: pip uninstall aiter" in outcome()
    assert "aiter" not in sys.modules


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("AITER_DOUBLE_IMPORT", "raises", "it raised RuntimeError: Get GPU arch from rocminfo failed"),
        ("AITER_DOUBLE_IMPORT", "aborts", "it ended a trial's child process (Aborted"),
        ("AITER_DOUBLE_IMPORT", "hangs", "did not finish in 4 s"),
        ("AITER_DOUBLE_KERNEL", "aborts", "it ended a trial's child process (Aborted"),
        ("AITER_DOUBLE_KERNEL", "backward-does-not-build", "build [module_rope_bwd] failed"),
    ],
)
def test_the_parent_survives_and_remembers(
    aiter_double, outcome, children, monkeypatch, variable, value, reason
):
    aiter_double()
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("ROCM_ACCEL_BUILD_TIMEOUT", "4" if value == "hangs" else "")
    assert reason in outcome()
    assert reason in outcome()
    assert len(children) == 1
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


def test_only_naming_it_starts_a_build(aiter_double, outcome, children, capsys, monkeypatch):
    double = aiter_double(built=["module_aiter_core"])
    assert "its kernels are not built: run rocm-accel warmup" in outcome("")
    assert not children
    # These look like the modules that the call needs, but are not.
    for name in ("module_rope_2c_fwd", "module_rope_2c_bwd"):
        (double.jit / f"{name}.so").touch()
    assert "module_rope_fwd is not built" in outcome("")
    assert (double.builds(), capsys.readouterr().err) == ([], "")

    assert outcome() is None
    assert "builds what it lacks (for at most 3600 s)" in capsys.readouterr().err
    assert [name for name, _ in double.builds()] == ["module_rope_fwd", "module_rope_bwd"]
    assert str(os.getpid()) not in {pid for _, pid in double.builds()}
    assert outcome("") is None
    assert len(children) == 2
    monkeypatch.setenv("AITER_REBUILD", "1")
    assert "AITER_REBUILD would start a build" in outcome("")


def one_rank(double):
    return f"""
        import sys, torch, rocm_accel
        from rocm_accel import devices
        devices.platform, devices.architecture = lambda device: "rocm", lambda device: "gfx942"
        sys.path.insert(0, {str(double.folder.parent)!r})
        rocm_accel.enable(hosts=[], rope="aiter", strict=True)
        rocm_accel.rope(torch.ones(1, 1, 1, 2), angles=torch.ones(1, 2))
        print(rocm_accel.report().to_dict()["routes"][0]["backend"])
    """


def test_several_ranks_build_once(aiter_double):
    double = aiter_double()
    rank = one_rank(double)
    answers = []
    ranks = [
        threading.Thread(
            target=lambda: answers.append(run_python(rank, AITER_DOUBLE_BUILD_SECONDS="1").stdout)
        )
        for _ in range(3)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in ranks:
            step(thread)
    assert answers == ["aiter\n"] * 3
    assert tuple(name for name, _ in double.builds()) == BUILT


def test_stale_locks_are_named_and_kept_and_deleting_them_helps(aiter_double, outcome):
    folder = aiter_double(built=["module_aiter_core"]).jit / "build"
    locks = folder / "lock_module_rope_fwd", folder / "module_rope_fwd/build/lock"
    locks[1].parent.mkdir(parents=True)
    for path in (*locks, locks[1].parent):
        path.touch()
        os.utime(path, (time.time() - builds.STALE_SECONDS + 5,) * 2)
    assert f"looks stale; if no job is building, delete {locks[0]} and {locks[1]}" in outcome()
    for lock in locks:
        lock.unlink()
    assert outcome() is None


def test_a_child_out_of_memory_bars_nothing(aiter_double, outcome, monkeypatch):
    aiter_double()
    monkeypatch.setenv("AITER_DOUBLE_IMPORT", "runs out of memory")
    with pytest.raises(torch.OutOfMemoryError, match="in a child process"):
        outcome()
    assert not verdicts.in_process
    assert not list(verdicts.trials_folder().glob("*.json"))


def test_a_child_does_not_outlive_its_parent(aiter_double):
    double = aiter_double()
    environment = {**os.environ, "AITER_DOUBLE_BUILD_SECONDS": "120", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(one_rank(double))], env=environment
    ) as parent:
        eventually(double.builds)
        parent.kill()
    eventually(lambda: not list(double.jit.glob("build/lock*")))
    assert not list(double.jit.glob("*.so"))


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_build_that_overruns_leaves_no_lock(aiter_double, outcome, monkeypatch):
    double = aiter_double()
    monkeypatch.setenv("AITER_DOUBLE_BUILD_SECONDS", "200")
    monkeypatch.setenv("ROCM_ACCEL_BUILD_TIMEOUT", "15")
    assert "ROCM_ACCEL_BUILD_TIMEOUT gives a build longer" in outcome()
    assert double.builds()
    assert not list(double.jit.glob("build/lock*"))
    monkeypatch.setenv("AITER_DOUBLE_BUILD_SECONDS", "0")
    monkeypatch.setenv("ROCM_ACCEL_BUILD_TIMEOUT", "300")
    assert outcome() is None


def test_a_bad_time_limit_is_named(aiter_double, outcome, monkeypatch):
    aiter_double()
    monkeypatch.setenv("ROCM_ACCEL_BUILD_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="ROCM_ACCEL_BUILD_TIMEOUT='soon' is not a positive number"):
        outcome()


def test_a_damaged_or_unwritable_cache_costs_only_time(
    aiter_double, outcome, children, monkeypatch, tmp_path
):
    aiter_double(built=BUILT)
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

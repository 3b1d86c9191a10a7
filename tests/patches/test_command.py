"""``rocm-accel patch``."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from rocm_accel.cli.main import main
from rocm_accel.cli.patch.hosts import HOSTS
from tests.patches import trees
from tests.patches.trees import snapshot
from tests.support import ROOT

TE = "transformer_engine"
ROPE, PACKAGE = f"{TE}/pytorch/attention/rope.py", f"{TE}/pytorch/attention/aiter_rope"


@pytest.fixture
def patch(capfd):
    def run(*arguments, status=0):
        assert main(["patch", *map(str, arguments)]) == status
        return "".join(capfd.readouterr())

    return run


@pytest.fixture
def tree(tmp_path):
    return trees.sketch(tmp_path / "a $(tree); 'é'", TE, "2.12.0.dev0")


def append(path, text):
    path.write_bytes(path.read_bytes() + text)


def test_list_and_show(patch):
    assert all(host in patch("list") for host in HOSTS)
    assert patch("show", TE) == "".join(p.read_text() for p in sorted(ROOT.glob(f"patches/{TE}/*")))
    assert "the choices are" in patch("show", "../apex", status=2)


def test_check_apply_and_revert_each_notice_the_state(patch, tree):
    (tree / ROPE).chmod(0o750)
    before = snapshot(tree)
    plan = patch("check", tree)
    assert f"{TE} 2.12.0.dev0 (checkout)" in plan
    assert f"append to {ROPE}" in plan
    assert "not applied" in patch("revert", tree)
    assert snapshot(tree) == before
    patch("apply", tree)
    applied = snapshot(tree)
    assert all("already applied" in patch(action, tree) for action in ("check", "apply"))
    assert snapshot(tree) == applied != before
    trees.write(tree / PACKAGE / "__pycache__/_router.cpython-311.pyc", "")
    patch("revert", tree / TE)
    assert snapshot(tree) == before


@pytest.mark.parametrize("work", [b"mine = 1\n", b"mine = 1", b"mine = 1\r\n"])
def test_work_before_and_after_the_block_is_kept(patch, tree, work):
    append(tree / ROPE, work)
    original = (tree / ROPE).read_bytes()
    patch("apply", tree)
    append(tree / ROPE, b"\nlater = 2\n")
    trees.write(tree / PACKAGE / "notes.txt", "mine")
    assert "already applied" in patch("apply", tree)
    patch("revert", tree)
    assert (tree / ROPE).read_bytes() == original + b"\nlater = 2\n"
    assert [path.name for path in (tree / PACKAGE).iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("accident", ["block twice", "host upgraded", "file lost"])
def test_a_series_that_is_partly_there_is_completed_or_removed(patch, tree, accident):
    before, original = snapshot(tree), (tree / ROPE).read_bytes()
    patch("apply", tree)
    applied = snapshot(tree)
    for action, expected in (("apply", applied), ("revert", before)):
        if accident == "block twice":
            append(tree / ROPE, (tree / ROPE).read_bytes().removeprefix(original))
        elif accident == "host upgraded":
            (tree / ROPE).write_bytes(original)
        else:
            (tree / PACKAGE / "_router.py").unlink()
        patch(action, tree)
        assert snapshot(tree) == expected


@pytest.mark.parametrize("name", [ROPE, f"{PACKAGE}/__init__.py"])
def test_an_edit_to_what_was_added_is_never_lost(patch, tree, name):
    patch("apply", tree)
    (tree / name).write_text((tree / name).read_text().replace("has_aiter_rope", "has_it"))
    edited = snapshot(tree)
    assert all("has been edited" in patch(action, tree, status=1) for action in ("check", "apply", "revert"))
    assert snapshot(tree) == edited


def test_a_block_that_was_continued_is_not_cut(patch, tree):
    patch("apply", tree)
    (tree / ROPE).write_text((tree / ROPE).read_text() + "\n# Mine\n        print(FusedRoPEFunc)\n")
    edited = snapshot(tree)
    assert "continued by indented lines" in patch("revert", tree, status=1)
    assert snapshot(tree) == edited


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("build_tools/VERSION.txt", "2.2.0", ">=2.3,<3, and this is 2.2.0"),
        (ROPE, None, "has no transformer_engine/pytorch/attention/rope.py"),
        (ROPE, "pass\n", "has no class FusedRoPEFunc"),
        (ROPE, "class FusedRoPEFunc():\n    def has_aiter_rope(): ...\n", "has_aiter_rope of its own"),
        (f"{PACKAGE}/_router.py", "mine", "is not the file that the patch adds"),
        (PACKAGE, "mine", "is not a folder"),
        (f"{TE}/__init__.py", None, "holds none of the packages"),
    ],
)
def test_a_tree_is_refused_with_the_reason(patch, tree, name, text, reason):
    (tree / name).unlink() if text is None else trees.write(tree / name, text)
    before = snapshot(tree)
    assert all(reason in patch(action, tree, status=1) for action in ("check", "apply"))
    assert snapshot(tree) == before


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("step", "name"), [("write_bytes", "backends.py"), ("replace", "backends.py"), ("unlink", "_plan.py")]
)
def test_a_failure_midway_changes_nothing(patch, tree, monkeypatch, step, name, error):
    if step == "unlink":
        patch("apply", tree)
    before, works, pending = snapshot(tree), getattr(Path, step), [error]

    def fails_once(path, *args, **kwargs):
        if name in path.name and pending:
            raise pending.pop()
        return works(path, *args, **kwargs)

    monkeypatch.setattr(Path, step, fails_once)
    patch("revert" if step == "unlink" else "apply", tree, status=1 if isinstance(error, OSError) else 130)
    assert snapshot(tree) == before


def test_an_installed_package_gets_no_tests_and_spares_its_hard_links(patch, tree, tmp_path, monkeypatch):
    site = tmp_path / "site"
    shutil.copytree(tree / TE, site / TE, copy_function=os.link)
    trees.write(site / f"{TE}-2.8.0.dist-info/METADATA", f"Name: {TE}\nVersion: 2.8.0\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, TE, raising=False)
    before, linked = snapshot(site), snapshot(tree)
    assert f"{TE} 2.8.0 (installed) in {site}" in patch("apply", TE)
    assert (site / PACKAGE).is_dir()
    assert not (site / "tests").exists()
    assert snapshot(tree) == linked
    patch("revert", site)
    assert snapshot(site) == before


def test_a_bad_target_is_a_usage_error(patch, tree):
    assert "neither a folder nor" in patch("apply", tree / "absent", status=2)
    assert "neither a folder nor" in patch("apply", "", status=2)
    assert "several hosts" in patch("apply", trees.sketch(tree, "apex"), status=2)

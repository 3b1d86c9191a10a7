"""``rocm-accel patch``."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from rocm_accel.cli.main import main
from rocm_accel.cli.patch import series_files
from rocm_accel.cli.patch.trees import PATCHABLE
from tests.patches import trees
from tests.patches.trees import snapshot
from tests.support import ROOT

TE = "transformer_engine"
FOLDER = f"{TE}/pytorch/attention"
ROPE, MODULE, TEST = f"{FOLDER}/rope.py", f"{FOLDER}/rope_aiter.py", "tests/pytorch/test_fused_rope_aiter.py"
#: In the form of an earlier release's series, whose own text is not kept.
EARLIER_BLOCK = b"\n\n# An earlier block.\nif True:\n    from .aiter_rope import earlier\n"
EARLIER_FILES = {f"{FOLDER}/aiter_rope/__init__.py": b"earlier = 1\n", TEST: b"# An earlier test.\n"}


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


@pytest.fixture
def patch_as_earlier(tmp_path, monkeypatch):
    checksum = series_files.checksum
    telling_lines = [checksum(b"# An earlier block."), checksum(b"from .aiter_rope import earlier")]
    block = series_files.EarlierBlock(len(EARLIER_BLOCK), checksum(EARLIER_BLOCK), telling_lines)
    files = {name: [checksum(content)] for name, content in EARLIER_FILES.items()}
    stored = {"hosts": {TE: {"blocks": {ROPE: [block._asdict()]}, "files": files}}}
    trees.write(tmp_path / "earlier.json", json.dumps(stored))
    monkeypatch.setattr(series_files, "_CHECKSUMS", tmp_path / "earlier.json")

    def run(tree, line_end=b"\n"):
        append(tree / ROPE, EARLIER_BLOCK.replace(b"\n", line_end))
        for name, content in EARLIER_FILES.items():
            trees.write(tree / name, content.replace(b"\n", line_end).decode())
        trees.write(tree / FOLDER / "aiter_rope/__pycache__/__init__.cpython-311.pyc", "")

    return run


def test_list_and_show(patch):
    assert all(host in patch("list") for host in PATCHABLE)
    assert patch("show", TE) == "".join(p.read_text() for p in sorted(ROOT.glob(f"patches/{TE}/*.patch")))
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
    trees.write(tree / FOLDER / "__pycache__/rope_aiter.cpython-311.pyc", "")
    patch("revert", tree / TE)
    assert snapshot(tree) == before


@pytest.mark.parametrize("work", [b"mine = 1\n", b"mine = 1", b"mine = 1\r\n"])
def test_work_before_and_after_the_block_is_kept(patch, tree, work):
    append(tree / ROPE, work)
    original = (tree / ROPE).read_bytes()
    patch("apply", tree)
    append(tree / ROPE, b"\nlater = 2\n")
    trees.write(tree / "tests/pytorch/notes.txt", "mine")
    assert "already applied" in patch("apply", tree)
    patch("revert", tree)
    assert (tree / ROPE).read_bytes() == original + b"\nlater = 2\n"
    assert [path.name for path in (tree / "tests/pytorch").iterdir()] == ["notes.txt"]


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
            (tree / MODULE).unlink()
        patch(action, tree)
        assert snapshot(tree) == expected


@pytest.mark.parametrize("name", [ROPE, MODULE])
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
        (MODULE, "mine", "is not the file that the patch adds"),
        ("tests", "mine", "is not a folder"),
        (f"{TE}/__init__.py", None, "holds none of the packages"),
    ],
)
def test_a_tree_is_refused_with_the_reason(patch, tree, name, text, reason):
    (tree / name).unlink() if text is None else trees.write(tree / name, text)
    before = snapshot(tree)
    assert all(reason in patch(action, tree, status=1) for action in ("check", "apply"))
    assert snapshot(tree) == before


@pytest.mark.parametrize("was_patched", [False, True])
def test_a_fork_with_its_own_aiter_rope_gets_the_attention_patch(patch, tree, was_patched):
    original, own = (tree / ROPE).read_bytes(), b"class RenamedRoPE():\n    def has_aiter_rope(): ...\n"
    backends = tree / FOLDER / "dot_product_attention/backends.py"
    unpatched = backends.read_bytes()
    if was_patched:
        patch("apply", tree)
    (tree / ROPE).write_bytes((tree / ROPE).read_bytes().replace(original, own))
    trees.write(tree / TEST, "# The fork's own test.")
    assert f"Patch 0001 is left out: {ROPE} has a has_aiter_rope of its own" in patch("apply", tree)
    assert "already applied" in patch("check", tree)
    for is_applied in (True, False):
        assert ((tree / ROPE).read_bytes(), (tree / TEST).read_text()) == (own, "# The fork's own test.")
        assert not (tree / MODULE).exists()
        assert backends.with_name("torch_aotriton.py").exists() == is_applied
        assert (backends.read_bytes() != unpatched) == is_applied
        patch("revert", tree)


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("step", "name"),
    [("write_bytes", "backends.py"), ("replace", "backends.py"), ("unlink", "torch_aotriton.py")],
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


@pytest.mark.parametrize("then", ["apply", "revert"])
@pytest.mark.parametrize(
    ("killed", "event", "name"),
    [
        ("apply", "open", "test_attention_aotriton.py."),
        ("apply", "os.rename", ".rope_aiter.py."),
        ("apply", "os.rename", ".backends.py."),
        ("apply", "os.remove", ".old"),
        ("revert", "os.remove", ".old"),
    ],
)
def test_what_a_killed_command_leaves_is_cleared_by_the_next(patch, tree, killed, event, name, then):
    expected = {"revert": snapshot(tree)}
    patch("apply", tree)
    expected["apply"] = snapshot(tree)
    if killed == "apply":
        patch("revert", tree)
    code = (
        "import os, sys; from rocm_accel.cli.main import main\n"
        "def kill(event, arguments):\n"
        f"    if event == {event!r} and {name!r} in str(arguments[0]): os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(kill); main(sys.argv[1:])"
    )
    result = subprocess.run([sys.executable, "-c", code, "patch", killed, tree], cwd=ROOT)
    assert result.returncode == -signal.SIGKILL
    assert snapshot(tree) not in expected.values()
    patch(then, tree)
    assert snapshot(tree) == expected[then]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner_and_mode(patch, tree, monkeypatch):
    os.chown(tree / ROPE, 1234, 4321)
    (tree / ROPE).chmod(0o640)
    for action in ("apply", "revert"):
        patch(action, tree)
        found = (tree / ROPE).stat()
        assert (found.st_uid, found.st_gid, found.st_mode & 0o7777) == (1234, 4321, 0o640)
    before = snapshot(tree)
    monkeypatch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))
    assert "would lose its owner" in patch("apply", tree, status=1)
    assert snapshot(tree) == before


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("action", ["apply", "revert"])
def test_an_earlier_series_is_replaced_or_removed(patch, patch_as_earlier, tree, action, line_end):
    (tree / ROPE).write_bytes((tree / ROPE).read_bytes().replace(b"\n", line_end))
    patch(action, tree)
    expected = snapshot(tree)
    patch("revert", tree)
    patch_as_earlier(tree, line_end)
    earlier = snapshot(tree)
    assert "series of an earlier rocm-accel" in patch("check", tree)
    assert snapshot(tree) == earlier
    patch(action, tree)
    assert snapshot(tree) == expected


@pytest.mark.parametrize("name", [ROPE, *EARLIER_FILES])
def test_an_edit_to_an_earlier_series_is_never_lost(patch, patch_as_earlier, tree, name):
    patch_as_earlier(tree)
    (tree / name).write_text((tree / name).read_text().replace("earlier", "mine", 1))
    edited = snapshot(tree)
    assert all("has been edited" in patch(action, tree, status=1) for action in ("check", "apply", "revert"))
    assert snapshot(tree) == edited


@pytest.mark.parametrize("action", ["apply", "revert"])
@pytest.mark.parametrize("host", PATCHABLE)
@pytest.mark.parametrize("release", ["58eb618", "08b3ce8"])
def test_each_released_series_is_replaced_or_removed(patch, tmp_path, release, host, action):
    def git(*arguments, cwd=ROOT, **options):
        return subprocess.run(["git", *arguments], cwd=cwd, capture_output=True, **options)

    if not shutil.which("git") or git("cat-file", "-e", f"{release}:patches").returncode:
        pytest.skip("needs a clone with the project's history")
    tree = trees.sketch(tmp_path, host)
    patch(action, tree)
    expected = snapshot(tree)
    patch("revert", tree)
    for name in git("ls-tree", "--name-only", release, f"patches/{host}/", text=True).stdout.split():
        git("apply", cwd=tree, input=git("show", f"{release}:{name}").stdout, check=True)
    assert "series of an earlier rocm-accel" in patch("check", tree)
    patch(action, tree)
    assert snapshot(tree) == expected


def test_an_installed_package_gets_no_tests_and_spares_its_hard_links(patch, tree, tmp_path, monkeypatch):
    site = tmp_path / "site"
    shutil.copytree(tree / TE, site / TE, copy_function=os.link)
    trees.write(site / f"{TE}-2.8.0.dist-info/METADATA", f"Name: {TE}\nVersion: 2.8.0\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, TE, raising=False)
    before, linked = snapshot(site), snapshot(tree)
    assert f"{TE} 2.8.0 (installed) in {site}" in patch("apply", TE)
    assert (site / MODULE).is_file()
    assert not (site / "tests").exists()
    assert snapshot(tree) == linked
    patch("revert", site)
    assert snapshot(site) == before


def test_a_bad_target_is_a_usage_error(patch, tree):
    assert "neither a folder nor" in patch("apply", tree / "absent", status=2)
    assert "neither a folder nor" in patch("apply", "", status=2)
    assert "several hosts" in patch("apply", trees.sketch(tree, "apex"), status=2)

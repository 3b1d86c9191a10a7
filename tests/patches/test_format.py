"""The patches as files: fresh, made only of additions, and fit for git and patch."""

import ast
import shutil
import subprocess
import sys

import pytest

from rocm_accel.cli.main import main
from rocm_accel.cli.patch import series_files
from rocm_accel.cli.patch.trees import PATCHABLE
from tests.patches import trees
from tests.support import ROOT

GIT = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid")


@pytest.mark.parametrize("host", PATCHABLE)
def test_a_patch_only_adds_and_stands_alone(host):
    for patch in series_files.load(host):
        for diff in patch.text.split("\ndiff --git ")[1:]:
            assert all(line.startswith("+") for line in diff.partition(" @@\n")[2].splitlines())
        assert sum(addition.content.count(b"\n") for addition in patch.additions) <= 480
        block, module, test = patch.additions
        assert (block.is_new_file, module.is_new_file, test.is_new_file) == (False, True, True)
        assert test.path.startswith("tests/")
        assert "_hip" not in module.path, "ROCm's Apex has that in its .gitignore"
        for addition in patch.additions:
            assert "rocm_accel" not in ast.unparse(ast.parse(addition.content))


@pytest.mark.parametrize("host", PATCHABLE)
def test_a_patch_that_imports_aiter_states_its_versions(host):
    for patch in series_files.load(host):
        message, module = patch.text.partition("\n---\n")[0], patch.additions[1].content.decode()
        assert ("import aiter" in module) == (">=0.1.5,<0.2" in message) == (">=0.1.5,<0.2" in module)


def test_no_patch_is_stale():
    subprocess.run([sys.executable, ROOT / "scripts/make_patches.py", "--check"], check=True)


@pytest.mark.parametrize(
    "tool",
    [(*GIT, "am"), (*GIT, "apply", "--whitespace=error"), ("patch", "-p1", "--no-backup-if-mismatch", "-i")],
)
@pytest.mark.parametrize("host", PATCHABLE)
def test_git_and_patch_give_what_the_command_gives(host, tool, tmp_path):
    if not shutil.which(tool[0]) or not shutil.which("git"):
        pytest.skip(f"needs git and {tool[0]}")
    root = trees.sketch(tmp_path, host)
    for command in (("init",), ("add", "."), ("commit", "-m", "Start")):
        subprocess.run([*GIT, *command], cwd=root, check=True, capture_output=True)
    before = trees.snapshot(root)
    for patch in sorted(ROOT.glob(f"patches/{host}/*.patch")):
        subprocess.run([*tool, patch], cwd=root, check=True)
    patched = trees.snapshot(root)
    assert main(["patch", "revert", str(root)]) == 0
    assert trees.snapshot(root) == before
    assert main(["patch", "apply", str(root)]) == 0
    assert trees.snapshot(root) == patched != before

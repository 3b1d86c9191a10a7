"""Host trees to patch, and the process that tests a patched one."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from rocm_accel.cli.main import main
from rocm_accel.cli.patch import series_files
from rocm_accel.cli.patch.trees import PATCHABLE
from tests.doubles.aiter_machine import ROUNDS, Machine
from tests.support import ROOT


def targets(host):
    return sorted({a.path for patch in series_files.load(host) for a in patch.additions if not a.is_new_file})


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def sketch(root, host, version=None):
    """A checkout with no more of the host than the command looks for."""
    write(root / "setup.py", "")
    write(root / PATCHABLE[host].package / "__init__.py", "")
    for target in targets(host):
        write(root / target, "".join(f"{line}): ...\n" for line in PATCHABLE[host].needs[Path(target).name]))
    if version:
        write(
            root / PATCHABLE[host].version_file[0],
            f'__version__ = "{version}"' if host == "transformers" else version,
        )
    return root


def checkout_of_installed(root, host):
    """A copy of the installed package, with links for what is large and no series touches."""
    source, package = Path(importlib.util.find_spec(host).origin).parent, root / PATCHABLE[host].package
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__", "models", "*.so"))
    if (source / "models").is_dir():
        (package / "models").symlink_to(source / "models")
    write(root / "setup.py", "")
    return root


def snapshot(root):
    """Every folder and file, without following links."""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name != ".git"]
        found[folder] = None
        paths = (Path(folder, name) for name in files)
        found |= {path: (path.read_bytes(), path.stat().st_mode) for path in paths if not path.is_symlink()}
    return found


def check_patched(root, host, aiter_is_read_only=False, **switches):
    """Applies the series, runs our checks and the patches' own tests on the result, and reverts it."""
    before = snapshot(root)
    assert main(["patch", "apply", str(root)]) == 0
    settings = {"read_only": True} if aiter_is_read_only else {"prebuilt": ROUNDS}
    machine = Machine.create(root.parent / "machine", **settings)
    # What importing AITER builds is in any image.
    machine.place("module_aiter_enum", "module_aiter_core")
    variables = machine.variables
    path = [(root / PATCHABLE[host].package).parent, variables["PYTHONPATH"]]
    result = subprocess.run(
        [
            *(sys.executable, "-B", "-m", "pytest", "-q", "--tb=short", "--noconftest", "-rs"),
            *("-p", "no:cacheprovider", "-p", "tests.patches.patched.plugin", "--disable-warnings"),
            *("-c", ROOT / "pyproject.toml", "--basetemp", root.parent / "inner"),
            *(ROOT / f"tests/patches/patched/check_{host}.py", *sorted(root.glob("tests/**/test_*.py"))),
        ],
        env={
            **os.environ,
            **variables,
            **switches,
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PATCHED_HOST": host,
            "CUDA_VISIBLE_DEVICES": "",
        },
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert bool(machine.builds()) == aiter_is_read_only
    assert " is off" not in result.stdout, "a patch's own tests were skipped"
    assert "test requires" not in result.stdout, "a patch's own tests were skipped"
    assert main(["patch", "revert", str(root)]) == 0
    assert snapshot(root) == before

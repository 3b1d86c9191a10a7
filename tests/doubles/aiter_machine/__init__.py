"""A machine on which AITER's real Python runs: it imports, picks kernels, and builds and loads modules.

``AITER_FOLDER`` names the folder that holds the ``aiter`` package: the installed wheel, or a checkout with
a ``_version.py``. ROCm's programs are the scripts in ``bin``, and what they "compile" is loaded as the stubs
in ``attention.py``, ``rope.py`` and ``rowwise.py``. Nothing here imports rocm_accel.
"""

import filecmp
import json
import os
import re
import shutil
from pathlib import Path

REAL = Path(os.environ.get("AITER_FOLDER", "unset")).absolute()
ROUNDS, TRUNCATES = "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=0", "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=2"
#: How every stub module's file starts. The compiler's flags follow.
MARK = "stub module"
_HERE = Path(__file__).parent
_DEFAULTS = {
    "architecture": "gfx942",
    # Without one, as in a Dockerfile, nothing answers what AITER asks of the GPU.
    "has_gpu": True,
    # The flags of modules that count as built already, all of them. With None, AITER has to build.
    "prebuilt": None,
    # As for a user who is not root in AMD's images.
    "read_only": False,
    # Modules with a table KERNELS, from a compiled function's name to its stub. See rope.py.
    "stubs": [],
    # From a pattern for a line of `launches` to "aborts", "raises" or "is wrong".
    "faults": {},
    # A shell pattern for the modules that do not compile.
    "broken_builds": "",
    "build_seconds": 0,
}


def _release_of(package):
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", (package / "_version.py").read_text())
    return tuple(map(int, found.groups()))


def real_release():
    """That of the Python that runs, whatever a machine calls it."""
    return _release_of(REAL / "aiter") if REAL.is_dir() else ()


class Machine:
    """It lives in ``folder``, so that child processes share it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.site, self.home = self.folder / "site", self.folder / "home"
        self.package = self.site / "aiter"
        self.jit = self.package / "jit"

    @classmethod
    def create(cls, folder, version=None, **settings):
        """``version`` changes what AITER calls itself and whose C++ the stubs copy, but not its Python."""
        machine = cls(folder)
        for old in (machine.site, machine.home):
            shutil.rmtree(old, ignore_errors=True)
        (machine.jit / "build").mkdir(parents=True)
        machine.home.mkdir()
        (machine.folder / "ck/include/ck").mkdir(parents=True, exist_ok=True)
        # Links, so that no build ends up in the real package.
        own = ("aiter", "jit", "build", "_version.py", "__pycache__")
        for inner in ("", "aiter", "aiter/jit"):
            for path in (REAL / inner).iterdir():
                if path.name not in own and path.suffix != ".so":
                    (machine.site / inner / path.name).symlink_to(path)
        # A copy, so that a test can write a broken one in its place.
        (machine.package / "__init__.py").unlink()
        shutil.copy(REAL / "aiter/__init__.py", machine.package)
        real_version = (REAL / "aiter/_version.py").read_text()
        (machine.package / "_version.py").write_text(
            f"__version__ = {version!r}\n" if version else real_version
        )
        (machine.site / "pybind11.py").write_text("def get_include():\n    return '.'\n")
        (machine.site / "sitecustomize.py").write_text(f"import {__name__}.loading as it\nit.in_child()\n")
        for log in ("builds.log", "launches.log"):
            (machine.folder / log).write_text("")
        (machine.folder / "settings.json").write_text(json.dumps(_DEFAULTS))
        machine.set(**settings)
        return machine

    def set(self, **changes):
        """See ``_DEFAULTS``. Running processes see the change too."""
        assert changes.keys() <= _DEFAULTS.keys()
        settings = self.settings | changes
        (self.folder / "settings.json").write_text(json.dumps(settings))
        for_scripts = ("architecture", "has_gpu", "broken_builds", "build_seconds")
        (self.folder / "settings.sh").write_text(
            "".join(f"{name}='{settings[name]}'\n" for name in for_scripts)
        )
        if changes.get("prebuilt"):
            names = json.loads((self.jit / "optCompilerConfig.json").read_text())
            ours = re.compile("module_(aiter_|rope|f?mha|rmsnorm|activation)")
            self.place(*filter(ours.match, names), flags=changes["prebuilt"])

    def place(self, *modules, flags=ROUNDS):
        """Puts built modules into the package."""
        for name in modules:
            (self.jit / f"{name}.so").write_text(
                f"{MARK}\n{flags}\namdhsa--{self.settings['architecture']}\n"
            )

    @property
    def settings(self):
        return json.loads((self.folder / "settings.json").read_text())

    @property
    def release(self):
        return _release_of(self.package)

    @property
    def variables(self):
        """What a child process needs in its environment."""

        def first(name, *folders):
            return os.pathsep.join(filter(None, (*map(str, folders), os.environ.get(name))))

        return {
            "AITER_MACHINE": str(self.folder),
            "PATH": first("PATH", _HERE / "bin"),
            "PYTHONPATH": first("PYTHONPATH", self.site, _HERE.parents[2]),
            "ROCM_HOME": str(_HERE),
            # Where CK's folder is missing, a checkout would clone it.
            "CK_DIR": str(self.folder / "ck"),
            "HOME": str(self.home),
        }

    def break_import(self, source):
        (self.package / "__init__.py").write_text(source)

    @property
    def imports_the_real_one(self):
        return filecmp.cmp(self.package / "__init__.py", REAL / "aiter/__init__.py", shallow=False)

    def builds(self):
        """The name of each module that was compiled, in order."""
        return (self.folder / "builds.log").read_text().split()

    def launches(self):
        """Each kernel call of any process, as the function's name and the variant that it picked."""
        return (self.folder / "launches.log").read_text().splitlines()

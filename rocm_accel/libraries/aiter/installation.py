"""Finding AITER and its state on disk without importing it: its import probes the GPU and can compile."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import sys
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from rocm_accel.reporting.reasons import Code, Reason, Unusable, unavailable

#: Earlier releases send windowed attention to a kernel that has no windows, and keep their builds elsewhere.
OLDEST = (0, 1, 5)
NEWEST_KNOWN = (0, 1, 21)
#: Importing AITER builds the modules whose names start with this.
CORE_PREFIX = "module_aiter_"
#: The newest known release builds for these architectures.
_ARCHITECTURES = ("gfx90a", "gfx94[012]", "gfx950", "gfx110[0-3]", "gfx115[0-3]", "gfx120[01]", "gfx1250")
#: Without the variable, AITER's setup.py uninstalls every Triton (from 0.1.14), and may install none.
INSTALL_REMEDY = (
    "use an image of AMD's that has AITER, or run git clone --recursive https://github.com/ROCm/aiter && "
    "AITER_USE_SYSTEM_TRITON=1 pip install --no-build-isolation ./aiter"
)


class Trait(NamedTuple):
    """A defect or a limit of the releases from ``since`` up to, but not including, ``until``."""

    since: tuple[int, ...] = OLDEST
    until: tuple[int, ...] | None = None

    def is_in(self, release: tuple[int, ...]) -> bool:
        return self.since <= release and (self.until is None or release < self.until)


class Install(NamedTuple):
    folder: Path
    #: The version is None for a source tree, and for a build made without its git history.
    version: Version | None

    def __str__(self) -> str:
        return f"AITER {self.version or 'of unknown version'}"

    def has(self, trait: Trait) -> bool:
        """An unknown version is taken to have every defect."""
        return self.version is None or trait.is_in(self.version.release)

    def is_known(self) -> bool:
        return self.version is not None and self.version.release <= NEWEST_KNOWN

    def why_not_for(self, architecture: str) -> Reason | None:
        if self.is_known() and not any(fnmatch(architecture, known) for known in _ARCHITECTURES):
            return unavailable(f"{self} does not build for {architecture}")
        return None

    def jit_folder(self) -> Path:
        """Return the folder in which AITER keeps what it builds."""
        if "AITER_JIT_DIR" in os.environ:
            return Path(os.environ["AITER_JIT_DIR"])
        own = self.folder / "jit"
        return own if os.access(own, os.W_OK) else Path(os.path.expanduser("~/.aiter/jit"))

    def built_modules(self) -> list[str]:
        folders = {self.jit_folder(), *([] if "AITER_JIT_DIR" in os.environ else [self.folder / "jit"])}
        return sorted({path.stem for folder in folders for path in folder.glob("*.so")})

    def find_builds_at_import(self) -> None:
        """Call this before importing AITER.

        Where its package is read-only, AITER builds in the user's home, but imports from the package alone.
        """
        import wrapt

        def extend_path(jit: ModuleType) -> None:
            if folder not in jit.__path__:
                jit.__path__.append(folder)

        folder = str(self.jit_folder())
        wrapt.register_post_import_hook(extend_path, "aiter.jit")

    def build_locks(self, module: str = "*") -> list[Path]:
        """Find a build's locks: its own, its compiler's, and those for third-party sources."""
        patterns = (f"lock_{module}", f"{module}/build/lock", "lock_3rdparty_*")
        return sorted({lock for pattern in patterns for lock in (self.jit_folder() / "build").glob(pattern)})


def find() -> Install | Reason:
    """Return the AITER that ``import aiter`` would give, or the reason why none can be used."""
    module = sys.modules.get("aiter")
    if module is not None:
        locations = getattr(module, "__path__", ())
    elif (spec := importlib.util.find_spec("aiter")) is not None:
        locations = spec.submodule_search_locations or ()
    else:
        return Reason(Code.NOT_INSTALLED, "AITER is not installed", INSTALL_REMEDY)
    for folder in map(Path, locations):
        if (folder / "ops/rope.py").is_file() and (folder / "jit/core.py").is_file():
            install = Install(folder, _version(folder))
            if install.version is not None and install.version.release < OLDEST:
                remedy = f"upgrade to {'.'.join(map(str, OLDEST))} or later"
                return Reason(Code.TOO_OLD, f"{install} is too old", remedy)
            return install
    text = "the installed package named aiter is an unrelated one"
    return Reason(Code.WRONG_PACKAGE, text, f"pip uninstall aiter, then {INSTALL_REMEDY}")


def require() -> Install:
    if isinstance(found := find(), Reason):
        raise Unusable(found.text, found.remedy)
    return found


def why_unusable() -> Reason | None:
    """Say why AITER's HIP kernels are out of reach, as far as its files and variables tell."""
    if isinstance(found := find(), Reason):
        return found
    if os.environ.get("AITER_TRITON_ONLY") == "1":
        return unavailable("AITER_TRITON_ONLY=1 leaves AITER without its HIP ops", "unset it")
    return None


def _version(folder: Path) -> Version | None:
    try:
        source = (folder / "_version.py").read_text(errors="replace")
        found = re.findall(r"""__version__\s*=(?:\s*version\s*=)?\s*['"]([^'"]+)""", source)
    except OSError:
        # Only metadata that lies beside the package is sure to be about it.
        beside = importlib.metadata.distributions(path=[str(folder.parent)])
        found = [d.version for d in beside if re.fullmatch(r"(amd[-_])?aiter", d.name or "")]
    try:
        version = Version(found[0])
    except (IndexError, InvalidVersion):
        return None
    # A build calls itself 0.1.0 without git history, and 0.1.dev1 in a shallow clone.
    return None if version.release <= (0, 1, 0) else version

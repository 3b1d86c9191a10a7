"""Finding a host on disk without importing it, and checking that its series fits it."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

from rocm_accel.cli.errors import UsageError
from rocm_accel.system.versions import is_outside


class Refusal(Exception):
    """The tree cannot be changed as asked, and is as it was. The message says why."""


class Host(NamedTuple):
    #: The package's folder in a checkout.
    package: str
    #: The range is empty where version numbers say nothing: NVIDIA's Apex is always 0.1.
    versions: str
    #: The file of a checkout that states the version, and the pattern that finds it there.
    version_file: tuple[str, str]
    #: Each file must hold these texts, which its block relies on. A fork's version number does not tell.
    needs: dict[str, tuple[str, ...]]
    #: A file that holds one of these texts has the fork's own form of the patch, so ours is left out.
    clashes: tuple[str, ...] = ()


PATCHABLE = {
    "transformer_engine": Host(
        "transformer_engine",
        ">=2.3,<3",
        ("build_tools/VERSION.txt", r"(\S+)"),
        {"rope.py": ("class FusedRoPEFunc(",), "backends.py": ("class UnfusedDotProductAttention(",)},
        ("has_aiter_rope",),
    ),
    "apex": Host(
        "apex",
        "",
        ("version.txt", r"(\S+)"),
        {"fused_rope.py": tuple(f"class FusedRoPE{form}Func(" for form in ("", "Cached", "THD", "2D"))},
    ),
    "transformers": Host(
        "src/transformers",
        ">=5.17,<6",
        ("src/transformers/__init__.py", r"""(?m)^__version__ = ["'](.+)["']"""),
        {
            "modeling_utils.py": ("class AttentionInterface(",),
            "hub_kernels.py": ("def use_kernel_forward_from_hub(",),
        },
    ),
}


class Tree(NamedTuple):
    host: str
    #: The top of a checkout, or the folder that holds an installed package.
    root: Path
    is_checkout: bool

    def __str__(self) -> str:
        kind = "checkout" if self.is_checkout else "installed"
        return f"{self.host} {self.version() or 'of unknown version'} ({kind}) in {self.root}"

    def locate(self, repository_path: str) -> Path | None:
        """Return the file's path in this tree, or None if installed packages lack it, as they do tests."""
        if self.is_checkout:
            return self.root / repository_path
        inside = repository_path.removeprefix(f"{PATCHABLE[self.host].package}/")
        return None if inside == repository_path else self.root / self.host / inside

    def version(self) -> str | None:
        name, pattern = PATCHABLE[self.host].version_file
        path = self.locate(name)
        if path and path.is_file() and (found := re.search(pattern, path.read_text(errors="replace"))):
            return found[1]
        beside = importlib.metadata.distributions(name=self.host, path=[str(self.root)])
        return next((distribution.version for distribution in beside), None)

    def require_supported(self, originals: dict[Path, bytes | None]) -> None:
        """Refuse a tree that the patches do not fit. ``originals`` holds its files without our blocks."""
        host = PATCHABLE[self.host]
        if is_outside(self.version(), host.versions):
            raise Refusal(f"the patches need {self.host}{host.versions}, and this is {self.version()}")
        for path, content in originals.items():
            name = path.relative_to(self.root)
            if content is None:
                raise Refusal(f"this {self.host} has no {name}, so there is nothing to patch")
            for needed in host.needs[path.name]:
                if needed.encode() not in content:
                    raise Refusal(f"{name} has no {needed.rstrip('(')}, which the patches rely on")


def find(target: str) -> Tree:
    """``target`` is a host's name, for the package that this Python would import, or else a folder."""
    if target in PATCHABLE:
        spec = importlib.util.find_spec(target)
        if spec is None or spec.origin is None or not spec.submodule_search_locations:
            raise UsageError(f"{target} is not installed for this Python. For a folder, write ./{target}")
        return _around_package(target, Path(spec.origin).parent.resolve())
    if not target or not os.path.isdir(target):
        raise UsageError(f"{target!r} is neither a folder nor one of {', '.join(PATCHABLE)}")
    folder = Path(target).resolve()
    if folder.name in PATCHABLE and (folder / "__init__.py").is_file():
        return _around_package(folder.name, folder)
    packages = [
        (name, folder / place)
        for name, host in PATCHABLE.items()
        for place in dict.fromkeys((host.package, name))
        if (folder / place / "__init__.py").is_file()
    ]
    if not packages:
        raise Refusal(f"{folder} holds none of the packages {', '.join(PATCHABLE)}")
    if len(packages) > 1:
        choices = ", ".join(str(package) for _, package in packages)
        raise UsageError(f"{folder} holds several hosts: name one of {choices}")
    return _around_package(*packages[0])


def _around_package(host: str, package: Path) -> Tree:
    place = Path(PATCHABLE[host].package).parts
    if package.parts[-len(place) :] == place:
        top = package.parents[len(place) - 1]
        # Careless wheels leave a setup.py among the installed packages.
        is_installed = any(top.glob(f"{host}-*.dist-info"))
        if not is_installed and any((top / mark).exists() for mark in (".git", "setup.py", "pyproject.toml")):
            return Tree(host, top, True)
    return Tree(host, package.parent, False)

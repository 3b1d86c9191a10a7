"""Finding the AOTriton that torch loaded. torch offers no query, and its own version does not tell."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import torch

_MAPS = Path("/proc/self/maps")
_TORCH = Path(torch.__file__).parent
# Transformer Engine's private copy is called libaotriton_TEprivate_v2, so it does not match.
_LIBRARY = "libaotriton_v2.so"


class Install(NamedTuple):
    version: tuple[int, int, int]
    #: The folder of the library, beside which its kernel images must lie.
    folder: Path

    def __str__(self) -> str:
        return "AOTriton {}.{}.{}".format(*self.version)

    def has_images(self, architecture: str) -> bool:
        """Packs are named after one architecture (gfx942) or a family (gfx120x, gfx11xx)."""
        packs = (self.folder / "aotriton.images").glob("amd-gfx*")
        patterns = ("gfx" + pack.name.removeprefix("amd-gfx").replace("x", ".") for pack in packs)
        return any(re.fullmatch(pattern, architecture) for pattern in patterns)


def find() -> Install | None:
    library = _mapped_library() or next(_TORCH.glob(f"lib/{_LIBRARY}*"), None)
    if library is None:
        return None
    version = _version_in_name(library.resolve()) or _version_in_header()
    return None if version is None else Install(version, library.resolve().parent)


def _mapped_library() -> Path | None:
    try:
        maps = _MAPS.read_text(errors="replace")
    except OSError:
        return None
    match = re.search(rf" (/.*/{re.escape(_LIBRARY)}[\d.]*)$", maps, re.MULTILINE)
    return Path(match[1]) if match else None


def _version_in_name(library: Path) -> tuple[int, int, int] | None:
    match = re.search(r"\.so\.(\d+)\.(\d+)\.(\d+)$", library.name)
    return (int(match[1]), int(match[2]), int(match[3])) if match else None


def _version_in_header() -> tuple[int, int, int] | None:
    try:
        header = (_TORCH / "include/aotriton/config.h").read_text(errors="replace")
    except OSError:
        return None
    # A field that is zero is left undefined.
    fields = dict(re.findall(r"^#define AOTRITON_VERSION_(\w+) +(\d+)", header, re.MULTILINE))
    if "MINOR" not in fields and "MAJOR" not in fields:
        return None
    return int(fields.get("MAJOR", 0)), int(fields.get("MINOR", 0)), int(fields.get("PATCH", 0))

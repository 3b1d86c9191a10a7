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
    #: This folder holds the library, and must hold its kernel images too.
    folder: Path

    def __str__(self) -> str:
        return "AOTriton {}.{}.{}".format(*self.version)

    def has_images(self, architecture: str) -> bool:
        """Packs are named after one architecture (gfx942) or a family (gfx120x, gfx11xx)."""
        packs = (self.folder / "aotriton.images").glob("amd-gfx*")
        patterns = ("gfx" + pack.name.removeprefix("amd-gfx").replace("x", ".") for pack in packs)
        return any(re.fullmatch(pattern, architecture) for pattern in patterns)


def find() -> Install | None:
    mapped = re.search(rf" (/.*/{re.escape(_LIBRARY)}[\d.]*)$", _text_of(_MAPS), re.MULTILINE)
    library = Path(mapped[1]) if mapped else next(_TORCH.glob(f"lib/{_LIBRARY}*"), None)
    if library is None:
        return None
    library = library.resolve()
    named = re.search(r"\.so\.(\d+)\.(\d+)\.(\d+)$", library.name)
    version = (int(named[1]), int(named[2]), int(named[3])) if named else _version_in_header()
    return None if version is None else Install(version, library.parent)


def _version_in_header() -> tuple[int, int, int] | None:
    header = _text_of(_TORCH / "include/aotriton/config.h")
    # A field that is zero is left undefined.
    fields = dict(re.findall(r"^#define AOTRITON_VERSION_(\w+) +(\d+)", header, re.MULTILINE))
    if "MINOR" not in fields and "MAJOR" not in fields:
        return None
    return int(fields.get("MAJOR", 0)), int(fields.get("MINOR", 0)), int(fields.get("PATCH", 0))


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

"""Reading a host's patches, which only add lines, and the checksums of what earlier releases added."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from rocm_accel.cli.errors import UsageError

_HERE = Path(__file__).parent
#: A wheel keeps the patches in the first folder, and a clone in the second.
_FOLDERS = (_HERE / "series", _HERE.parents[2] / "patches")
_CHECKSUMS = _HERE / "earlier_series.json"


class Addition(NamedTuple):
    #: The path is relative to the top of the host's repository.
    path: str
    content: bytes
    is_new_file: bool


class Patch(NamedTuple):
    number: str
    subject: str
    text: str
    additions: list[Addition]


class EarlierBlock(NamedTuple):
    """An earlier release appended these lines to one of the host's files. They start with an empty one."""

    size: int
    checksum: str
    #: The checksums of its comment and its import, unindented, still identify a block that has been edited.
    telling_lines: list[str]

    def find(self, content: bytes) -> bytes | None:
        """Return the block's text with Unix line ends, wherever in ``content`` it has moved to."""
        content = content.replace(b"\r\n", b"\n")
        starts = (line_end.start() for line_end in re.finditer(b"\n(?=\n)", content))
        candidates = (content[start : start + self.size] for start in starts)
        return next((text for text in candidates if checksum(text) == self.checksum), None)

    def has_traces_in(self, content: bytes) -> bool:
        return any(checksum(line.strip()) in self.telling_lines for line in content.splitlines())


def load(host: str) -> list[Patch]:
    for folder in _FOLDERS:
        if paths := sorted((folder / host).glob("*.patch")):
            return [_parse(path) for path in paths]
    raise UsageError(f"this installation has no patches for {host}: reinstall rocm-accel")


def load_earlier(host: str) -> tuple[dict[str, list[str]], dict[str, list[EarlierBlock]]]:
    """Return the added files' checksums and the appended blocks, both by path in the host's repository."""
    stored = json.loads(_CHECKSUMS.read_bytes())["hosts"][host]
    blocks = {path: [EarlierBlock(**block) for block in found] for path, found in stored["blocks"].items()}
    return stored["files"], blocks


def checksum(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def _parse(path: Path) -> Patch:
    text = path.read_text(encoding="utf-8")
    message, *diffs = text.split("\ndiff --git ")
    additions = []
    for diff in diffs:
        header, _, hunk = diff.partition(" @@\n")
        content = "".join(f"{line[1:]}\n" for line in hunk.splitlines())
        name = re.findall(r"(?m)^\+\+\+ b/(.+)$", header)[0]
        additions.append(Addition(name, content.encode(), "\nnew file mode " in header))
    return Patch(path.name[:4], re.findall(r"(?m)^Subject: \[.*?\] (.+)$", message)[0], text, additions)

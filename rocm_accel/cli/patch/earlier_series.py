"""Recognising what earlier releases added to a tree. Only checksums of it are kept."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

_CHECKSUMS = Path(__file__).with_name("earlier_series.json")


class Block(NamedTuple):
    """Lines that were appended to one of the host's files. They start with an empty one."""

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


def load(host: str) -> tuple[dict[str, list[str]], dict[str, list[Block]]]:
    """Return the added files' checksums and the appended blocks, both by path in the host's repository."""
    stored = json.loads(_CHECKSUMS.read_bytes())["hosts"][host]
    blocks = {path: [Block(**block) for block in found] for path, found in stored["blocks"].items()}
    return stored["files"], blocks


def checksum(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()

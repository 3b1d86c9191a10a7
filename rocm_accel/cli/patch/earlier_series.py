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
    #: Of its comment and its import, without their indentation. They betray a block that was edited.
    telling_lines: list[str]

    def find(self, content: bytes) -> bytes | None:
        """Its text with Unix line ends, wherever it has moved to."""
        content = content.replace(b"\r\n", b"\n")
        starts = (line_end.start() for line_end in re.finditer(b"\n(?=\n)", content))
        candidates = (content[start : start + self.size] for start in starts)
        return next((text for text in candidates if checksum(text) == self.checksum), None)

    def has_traces_in(self, content: bytes) -> bool:
        return any(checksum(line.strip()) in self.telling_lines for line in content.splitlines())


class EarlierSeries(NamedTuple):
    """By path in the host's repository."""

    files: dict[str, list[str]]
    blocks: dict[str, list[Block]]


def load(host: str) -> EarlierSeries:
    stored = json.loads(_CHECKSUMS.read_bytes())["hosts"][host]
    blocks = {path: [Block(**block) for block in found] for path, found in stored["blocks"].items()}
    return EarlierSeries(stored["files"], blocks)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()

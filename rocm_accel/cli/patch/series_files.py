"""Reading the patches. They only add, so each file's change is just the lines that it gains."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from rocm_accel.cli.errors import UsageError

_HERE = Path(__file__).parent
#: A wheel keeps the patches in the first folder, and a clone in the second.
_FOLDERS = (_HERE / "series", _HERE.parents[2] / "patches")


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


def load(host: str) -> list[Patch]:
    for folder in _FOLDERS:
        if paths := sorted((folder / host).glob("*.patch")):
            return [_parse(path) for path in paths]
    raise UsageError(f"this installation has no patches for {host}: reinstall rocm-accel")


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

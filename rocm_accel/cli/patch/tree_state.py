"""What each file of a series holds now, and would hold with and without it.

Our blocks are found by their text, wherever they have moved to. Every other byte of a file is kept.
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rocm_accel.cli.patch.hosts import Refusal
from rocm_accel.cli.patch.series_files import Patch
from rocm_accel.cli.patch.trees import Tree


class FileState(NamedTuple):
    """None is a file that does not exist."""

    path: Path
    is_appended_to: bool
    current: bytes | None
    applied: bytes | None
    reverted: bytes | None


def read_state(tree: Tree, series: list[Patch]) -> list[FileState]:
    """The new files, and then those that are appended to."""
    states = []
    blocks: dict[Path, list[bytes]] = defaultdict(list)
    for addition in (addition for patch in series for addition in patch.additions):
        if (path := tree.locate(addition.path)) is None:
            continue
        if addition.is_new_file:
            states.append(_new_file(path, addition.content))
        else:
            blocks[path].append(addition.content)
    return states + [_appended_file(path, texts) for path, texts in blocks.items()]


def _new_file(path: Path, content: bytes) -> FileState:
    current = _read(path)
    if current is not None and current.replace(b"\r\n", b"\n") != content:
        raise _foreign(f"{path} is not the file that the patch adds")
    return FileState(path, False, current, current or content, None)


def _appended_file(path: Path, blocks: list[bytes]) -> FileState:
    current = _read(path)
    if current is None:
        # Never written: the tree is refused for lacking the file.
        return FileState(path, True, None, b"", None)
    applied = reverted = current
    for block in blocks:
        # Git converts line ends on checkout where it is told to.
        if b"\r\n" in current:
            block = block if block in current else block.replace(b"\n", b"\r\n")
        before, _, after = applied.partition(block)
        if _is_indented(after):
            raise _foreign(f"the block appended to {path} is continued by indented lines")
        # Neither git nor patch notices that a block is appended a second time.
        applied = before + block + after.replace(block, b"")
        reverted = _without(reverted, block)
        if any(line in reverted for line in block.splitlines() if _is_telling(line)):
            raise _foreign(f"the block appended to {path} is not the one that the patch adds")
    return FileState(path, True, current, applied, reverted)


def _without(content: bytes, block: bytes) -> bytes:
    first, *rest = content.split(block)
    after = b"".join(rest)
    # The block may have ended a last line that had no line end, and lines may follow it.
    return first + b"\n" * (bool(after) and not first.endswith(b"\n") and not after.startswith(b"\n")) + after


def _is_indented(source: bytes) -> bool:
    code = (line for line in source.splitlines() if line.strip() and not line.lstrip().startswith(b"#"))
    return next(code, b"").startswith((b" ", b"\t"))


def _is_telling(line: bytes) -> bool:
    """A block's comment and its import occur nowhere else."""
    return line.lstrip().startswith((b"# ", b"from "))


def _read(path: Path) -> bytes | None:
    if path.is_symlink():
        raise Refusal(f"{path} is a symbolic link, and what it leads to may be shared")
    return path.read_bytes() if path.exists() else None


def _foreign(problem: str) -> Refusal:
    return Refusal(
        f"{problem}. It has been edited, or comes from another release of rocm-accel: "
        "undo the edit, or revert with that release. Nothing was changed"
    )

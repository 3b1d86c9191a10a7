"""What each file of a series holds now, and would hold with and without it.

Our blocks are found by their text, wherever they have moved to. Every other byte of a file is kept.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from rocm_accel.cli.patch import series_files
from rocm_accel.cli.patch.series_files import EarlierBlock
from rocm_accel.cli.patch.trees import PATCHABLE, Refusal, Tree


class FileState(NamedTuple):
    """A content of None means that the file does not exist."""

    path: Path
    is_appended_to: bool
    current: bytes | None
    applied: bytes | None
    reverted: bytes | None
    #: An outdated file holds something that an earlier release added.
    is_outdated: bool = False


def read_state(tree: Tree) -> tuple[list[FileState], list[str]]:
    """Return the files' states, and a note for each patch that is left out because a fork has its own.

    First come the new files, then those that are appended to, and then those that only an earlier release
    added. Changed in this order, every block finds its module at every moment.
    """
    patches = series_files.load(tree.host)
    earlier_files, earlier_blocks = series_files.load_earlier(tree.host)
    additions = [addition for patch in patches for addition in patch.additions]
    files = {addition.path: addition.content for addition in additions if addition.is_new_file}
    targets = [addition.path for addition in additions if not addition.is_new_file]
    names = (*files, *targets, *earlier_blocks, *earlier_files)
    paths = {name: path for name in names if (path := tree.locate(name))}
    states = {}
    for name in (*targets, *earlier_blocks):
        blocks = [addition.content for addition in additions if addition.path == name]
        states[name] = _appended_file(paths[name], blocks, earlier_blocks.get(name, []))
    unwanted, notes = set(), []
    for patch, target in zip(patches, targets, strict=True):
        for clash in PATCHABLE[tree.host].clashes:
            if clash.encode() in (states[target].reverted or b""):
                unwanted |= {addition.path for addition in patch.additions}
                notes.append(f"Patch {patch.number} is left out: {target} has a {clash} of its own.")
    for name in [name for name in paths if name not in states]:
        if state := _added_file(paths[name], files.get(name), earlier_files.get(name, [])):
            states[name] = state
        elif name not in unwanted:
            raise _foreign(f"{paths[name]} is not the file that the patch adds")
    for name in unwanted & states.keys():
        states[name] = states[name]._replace(applied=states[name].reverted)
    return [states[name] for name in paths if name in states], notes


def _added_file(path: Path, content: bytes | None, earlier_checksums: list[str]) -> FileState | None:
    """Return None if the file at this path is not one that any release added."""
    current = _read(path)
    if current is None or current.replace(b"\r\n", b"\n") == content:
        return FileState(path, False, current, current or content, None)
    if series_files.checksum(current) not in earlier_checksums:
        return None
    return FileState(path, False, current, content, None, is_outdated=True)


def _appended_file(path: Path, blocks: list[bytes], earlier_blocks: list[EarlierBlock]) -> FileState:
    current = _read(path)
    if current is None:
        # This state is never written, because a tree that lacks the file is refused.
        return FileState(path, True, None, b"", None)
    upgraded = current
    for earlier in earlier_blocks:
        if block := earlier.find(upgraded):
            upgraded = _without(upgraded, _as_written(path, upgraded, block))
    applied = reverted = upgraded
    for block in blocks:
        block = _as_written(path, applied, block)
        before, _, after = applied.partition(block)
        # Neither git nor patch notices that a block is appended a second time.
        applied = before + block + after.replace(block, b"")
        reverted = _without(reverted, block)
    # A block's comment and the import of its module occur nowhere else, so they show an edited block.
    telling_lines = re.findall(rb"(?m)^ *(?:# |from ).*(?i:aiter|aotriton).*", b"".join(blocks))
    has_earlier_traces = any(earlier.has_traces_in(reverted) for earlier in earlier_blocks)
    if has_earlier_traces or any(line in reverted for line in telling_lines):
        raise _foreign(f"the block appended to {path} is not the one that the patch adds")
    return FileState(path, True, current, applied, reverted, is_outdated=upgraded != current)


def _as_written(path: Path, content: bytes, block: bytes) -> bytes:
    """Return the block with the file's line ends, since git may have converted them on checkout."""
    if b"\r\n" in content and block not in content:
        block = block.replace(b"\n", b"\r\n")
    later = (line for line in content.partition(block)[2].splitlines() if line.strip()[:1] not in (b"", b"#"))
    if next(later, b"").startswith((b" ", b"\t")):
        raise _foreign(f"the block appended to {path} is continued by indented lines")
    return block


def _without(content: bytes, block: bytes) -> bytes:
    first, *rest = content.split(block)
    after = b"".join(rest)
    # The block may have ended a last line that had no line end, and lines may follow it.
    is_run_on = after and not first.endswith(b"\n") and not after.startswith((b"\n", b"\r\n"))
    return first + (b"\n" if is_run_on else b"") + after


def _read(path: Path) -> bytes | None:
    if path.is_symlink():
        raise Refusal(f"{path} is a symbolic link, and what it leads to may be shared")
    return path.read_bytes() if path.exists() else None


def _foreign(problem: str) -> Refusal:
    return Refusal(
        f"{problem}. It has been edited, or comes from a later release of rocm-accel: "
        "undo the edit, or revert with that release"
    )

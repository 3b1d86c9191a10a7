"""Changing several files, all of them or none."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

from rocm_accel.cli.patch.hosts import Refusal

#: A path, what it holds and what it is to hold. None is no file.
Change = tuple[Path, bytes | None, bytes | None]


def require_writable(paths: Sequence[Path]) -> None:
    for path in paths:
        folder = next(parent for parent in path.parents if parent.exists())
        if not folder.is_dir():
            raise Refusal(f"{folder} is not a folder. Nothing was changed")
        for place in (folder, path):
            if place.exists() and not os.access(place, os.W_OK):
                raise Refusal(f"{place} is not writable. Nothing was changed")


def commit(changes: Sequence[Change]) -> None:
    """Everything is written first, so only renames are left to fail, and renames undo them.

    A rename also spares the other hard links to a file, which uv and conda share between environments.
    """
    require_writable([path for path, _, _ in changes])
    mark = uuid.uuid4().hex
    drafts = {path: path.with_name(f".{path.name}.{mark}.new") for path, _, _ in changes}
    backups = {path: path.with_name(f".{path.name}.{mark}.old") for path, _, _ in changes}
    new_folders = {parent for path in drafts for parent in path.parents if not parent.exists()}
    begun: list[Change] = []
    try:
        for path, old, new in changes:
            path.parent.mkdir(parents=True, exist_ok=True)
            if old is not None:
                shutil.copy2(path, backups[path])
            if new is not None:
                drafts[path].write_bytes(new)
                if old is not None:
                    shutil.copymode(path, drafts[path])
        for path, old, new in changes:
            if (path.read_bytes() if path.exists() else None) != old:
                raise Refusal(f"{path} changed meanwhile. Nothing was changed")
            begun.append((path, old, new))
            if new is None:
                path.unlink()
            else:
                drafts[path].replace(path)
    except BaseException as error:
        for path, old, _ in reversed(begun):
            if old is None:
                path.unlink(missing_ok=True)
            else:
                backups[path].replace(path)
        _clean_up([*drafts.values(), *backups.values()], new_folders)
        if isinstance(error, OSError):
            raise Refusal(f"{error}. Nothing was changed") from error
        raise
    removed = [path for path, _, new in changes if new is None]
    compiled = [cache for path in removed for cache in path.parent.glob(f"__pycache__/{path.stem}.*.pyc")]
    emptied = {folder for path in removed for folder in (path.parent / "__pycache__", *path.parents[:3])}
    _clean_up([*backups.values(), *compiled], emptied)


def _clean_up(files: Sequence[Path], folders: set[Path]) -> None:
    """A folder goes only if it is empty."""
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()

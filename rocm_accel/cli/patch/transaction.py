"""Changing several files, all of them or none."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from rocm_accel.cli.patch.trees import Refusal

#: A change is a path, its old content and its new content. None means that the file does not exist.
Change = tuple[Path, bytes | None, bytes | None]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder itself, so that no command clears another's drafts and no lock file is left."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # NFS cannot lock a folder.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def require_writable(paths: Sequence[Path]) -> None:
    for path in paths:
        folder = next(parent for parent in path.parents if parent.exists())
        if not folder.is_dir():
            raise Refusal(f"{folder} is not a folder")
        for place in (folder, path):
            if place.exists() and not os.access(place, os.W_OK):
                raise Refusal(f"{place} is not writable")


def commit(changes: Sequence[Change]) -> None:
    """Everything is written first, so only renames are left to fail, and renames undo them.

    A rename also spares the other hard links to a file, which uv and conda share between environments.
    """
    require_writable([path for path, _, _ in changes])
    mark = uuid.uuid4().hex
    drafts = {path: path.with_name(f".{path.name}.{mark}.new") for path, _, _ in changes}
    backups = {path: path.with_name(f".{path.name}.{mark}.old") for path, _, _ in changes}
    undo = contextlib.ExitStack()
    try:
        for path, old, new in changes:
            path.parent.mkdir(parents=True, exist_ok=True)
            if old is not None:
                shutil.copy2(path, backups[path])
                _copy_owner_and_mode(path, backups[path])
            if new is not None:
                drafts[path].write_bytes(new)
                if old is not None:
                    _copy_owner_and_mode(path, drafts[path])
        for path, old, new in changes:
            if (path.read_bytes() if path.exists() else None) != old:
                raise Refusal(f"{path} was edited while this command ran")
            if old is None:
                undo.callback(path.unlink, missing_ok=True)
            else:
                undo.callback(backups[path].replace, path)
            if new is None:
                path.unlink()
            else:
                drafts[path].replace(path)
    except BaseException as error:
        undo.close()
        clear_leftovers([*drafts])
        if isinstance(error, OSError):
            raise Refusal(str(error)) from error
        raise


def clear_leftovers(paths: Sequence[Path]) -> None:
    """Remove the drafts and backups of any run, even a killed one, and what removed files leave behind."""
    mark = "[0-9a-f]" * 32
    patterns = [(path, f".{path.name}.{mark}.{suffix}") for path in paths for suffix in ("new", "old")]
    absent = [path for path in paths if not path.exists()]
    patterns += [(path, f"__pycache__/{path.stem}.*.pyc") for path in absent]
    emptied = {folder for path in absent for folder in (path.parent / "__pycache__", *path.parents[:3])}
    for file in [file for path, pattern in patterns for file in path.parent.glob(pattern)]:
        with contextlib.suppress(OSError):
            file.unlink()
    # A folder that is not empty stays.
    for folder in sorted(emptied, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _copy_owner_and_mode(source: Path, copy: Path) -> None:
    wanted, found = source.stat(), copy.stat()
    if (wanted.st_uid, wanted.st_gid) != (found.st_uid, found.st_gid):
        try:
            os.chown(copy, wanted.st_uid, wanted.st_gid)
        except PermissionError:
            raise Refusal(f"{source} would lose its owner or group: run this as its owner or root") from None
    shutil.copymode(source, copy)

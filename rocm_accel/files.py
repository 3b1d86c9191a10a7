"""Where we keep files, and writing one without harming what is already at its path."""

from __future__ import annotations

import errno
import os
import shutil
import sys
from pathlib import Path

#: Someone else's file, a file in a read-only folder, or one that is mounted into a container.
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rocm_accel")


def is_stream(path: Path) -> bool:
    """Whether the path leads to a pipe, a device or an open descriptor, such as ``/dev/stdout``."""
    return os.path.exists(path) and (not os.path.isfile(path) or descriptor_of(path) is not None)


def descriptor_of(path: Path) -> int | None:
    """The number of the open file that ``/dev/stdout``, ``/dev/fd/3`` or a link to them stands for."""
    while os.path.exists(path) and path.is_symlink():
        if os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def write_atomically(path: Path, content: str | bytes) -> None:
    """Follows links, and keeps an existing file's mode and owner.

    A file is written whole or not at all, unless a new file cannot take its place.
    """
    data = f"{content}\n".encode() if isinstance(content, str) else content
    if (descriptor := descriptor_of(path)) is not None:
        # Opening the path anew would empty the log file to which the output is redirected.
        for printed in filter(None, (sys.stdout, sys.stderr)):
            printed.flush()
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
    elif _must_stay(path):
        path.write_bytes(data)
    else:
        try:
            _replace(Path(os.path.realpath(path)), data)
        except OSError as error:
            if error.errno not in _CANNOT_REPLACE or not path.exists():
                raise
            path.write_bytes(data)


def _must_stay(path: Path) -> bool:
    """A new file would cut off a pipe's reader or a hard link, or get around write protection."""
    try:
        links = path.stat().st_nlink
    except FileNotFoundError:
        return False
    return links > 1 or not path.is_file() or not os.access(path, os.W_OK)


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not the process id: containers that share a folder repeat those.
    draft = path.with_name(f".rocm_accel.{os.urandom(16).hex()}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                old, new = path.stat(), draft.stat()
                if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                    os.chown(draft, old.st_uid, old.st_gid)
                shutil.copymode(path, draft)
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

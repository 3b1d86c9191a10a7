"""Where we keep files, and writing one without harming what is already at its path."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rocm_accel")


def is_stream(path: Path) -> bool:
    """Tell whether the path leads to a pipe, a device or an open descriptor, such as ``/dev/stdout``."""
    return os.path.exists(path) and (not os.path.isfile(path) or descriptor_of(path) is not None)


def descriptor_of(path: Path) -> int | None:
    """Return the descriptor that ``/dev/stdout``, ``/dev/fd/3`` or a link to them stands for."""
    while os.path.exists(path) and path.is_symlink():
        if os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def write_atomically(path: Path, content: str | bytes) -> None:
    """A regular file is replaced whole or not at all. Symbolic links are followed."""
    data = f"{content}\n".encode() if isinstance(content, str) else content
    if (descriptor := descriptor_of(path)) is not None:
        # Opening the path anew would empty the log file to which the output is redirected.
        for printed in filter(None, (sys.stdout, sys.stderr)):
            printed.flush()
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
    elif is_stream(path):
        path.write_bytes(data)
    else:
        _replace(Path(os.path.realpath(path)), data)


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # This raises for a write-protected file and for a loop of links, which a new file would get around.
    with contextlib.suppress(FileNotFoundError):
        os.close(os.open(path, os.O_WRONLY))
    # The name is random, because containers that share a folder can have the same process id.
    draft = path.with_name(f".rocm_accel.{os.urandom(16).hex()}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                # Any member can keep the group, but only root can keep another user as the owner.
                with contextlib.suppress(PermissionError):
                    os.chown(draft, -1, path.stat().st_gid)
                    os.chown(draft, path.stat().st_uid, -1)
                shutil.copymode(path, draft)
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

"""Mistakes that deserve a message and not a traceback, and the checks that find them before any long work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from rocm_accel.reporting.reasons import UsageError as UsageError
from rocm_accel.system.files import descriptor_of, is_stream, write_atomically

_MOUNTS = Path("/proc/self/mounts")


@contextlib.contextmanager
def settings_checked() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


def check_writable(path: Path) -> None:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder: give a file name")
    if descriptor_of(path) is not None:
        return
    if os.path.exists(path) and (path.is_socket() or not os.access(path, os.W_OK)):
        raise UsageError(f"cannot write {path}: it is write-protected, or a socket")
    if is_stream(path):
        return
    target = Path(os.path.realpath(path))
    if os.path.islink(target):
        raise UsageError(f"cannot write {path}: its links form a loop")
    if _MOUNTS.exists() and f" {target} " in _MOUNTS.read_text(errors="replace"):
        raise UsageError(f"cannot replace {path}, which is a mount point: mount its folder instead")
    folder = next(parent for parent in target.parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: {folder} is no folder that you may write to")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def write(path: Path, content: str | bytes) -> None:
    with writing(path):
        write_atomically(path, content)

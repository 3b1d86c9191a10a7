"""Where we keep files, and writing one whole or not at all."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rocm_accel")


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not the process id: containers that share a folder repeat those.
    draft = path.with_name(f".{path.name}.{os.urandom(16).hex()}")
    try:
        draft.write_bytes(f"{content}\n".encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

"""What the machine's files tell, for when torch cannot."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_DRIVER = Path("/dev/kfd")


def amd_architectures() -> list[str]:
    """Lists each GPU that the kernel's driver knows. The driver writes gfx90a as 90010."""
    found = []
    for node in sorted(_TOPOLOGY.glob("*/properties")):
        match = re.search(r"^gfx_target_version (\d+)", _read(node), re.MULTILINE)
        if match and (number := int(match[1])):
            found.append(f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}")
    return found


def why_no_access() -> str | None:
    if not _DRIVER.exists():
        return f"{_DRIVER} is missing: start the container with --device=/dev/kfd --device=/dev/dri"
    if not os.access(_DRIVER, os.R_OK | os.W_OK):
        return f"you may not open {_DRIVER}: join the groups render and video, and log in again"
    return None


def rocm_version() -> str | None:
    """Gives the version of the system's ROCm, which may differ from the libraries in torch's wheel."""
    match = re.match(r"\d+(\.\d+)+", _read(Path(os.environ.get("ROCM_PATH") or "/opt/rocm", ".info/version")))
    return match[0] if match else None


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""

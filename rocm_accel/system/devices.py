"""Facts about devices and the torch build."""

from __future__ import annotations

from typing import Literal

import torch
from packaging.version import Version

Platform = Literal["rocm", "cuda", "cpu", "other"]


def platform(device: torch.device) -> Platform:
    if device.type == "cuda":
        return "rocm" if torch.version.hip else "cuda"
    return "cpu" if device.type == "cpu" else "other"


def architecture(device: torch.device) -> str:
    """Return a GPU's architecture without its feature flags, such as ``gfx942``, or else a device's type."""
    if device.type != "cuda":
        return device.type
    return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_autocasting(device: torch.device) -> bool:
    # Older versions of torch.compile cannot trace is_autocast_available.
    has_autocast = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return has_autocast and torch.is_autocast_enabled(device.type)


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def torch_release() -> tuple[int, ...]:
    return Version(torch.__version__).release[:2]

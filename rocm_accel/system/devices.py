"""Facts about devices and the torch build."""

from __future__ import annotations

import threading
from typing import Literal

import torch
from packaging.version import Version

Platform = Literal["rocm", "cuda", "cpu", "other"]


class _Replay(threading.local):
    #: This thread runs a step that is to be replayed, to warm it up or to capture it. Both runs must choose
    #: the same kernels, and the time that Python takes plays no part in the choice.
    is_prepared = False


replay = _Replay()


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
    """Whether a graph is being captured or warmed up, so that nothing may wait for the device."""
    return replay.is_prepared or is_stream_capturing(device)


def is_stream_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_autocasting(device: torch.device) -> bool:
    # Older versions of torch.compile cannot trace is_autocast_available.
    has_autocast = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return has_autocast and torch.is_autocast_enabled(device.type)


def allows_tf32(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype != torch.float32 or device.type != "cuda":
        return False
    # torch 2.9 added the first setting. Once it has been set, reading the second raises.
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def torch_release() -> tuple[int, ...]:
    return Version(torch.__version__).release[:2]

"""Whether Triton kernels can run at all."""

from __future__ import annotations

import functools
import importlib.util
import os

import torch
from packaging.version import Version

from .. import _device

_OLDEST = (3, 2)


def refusals(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> list[str]:
    platform = _device.platform(device)
    if platform == "other" or (platform == "cpu" and not is_interpreted()):
        return [f"needs a GPU, not {device.type}"]
    if importlib.util.find_spec("triton") is None:
        return ["Triton is not installed"]
    if release() < _OLDEST:
        return ["needs Triton {}.{} or later".format(*_OLDEST)]
    if torch.bfloat16 in dtypes and is_interpreted():
        return ["Triton's interpreter gets torch.bfloat16 wrong"]
    return []


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def release() -> tuple[int, ...]:
    import triton

    return Version(triton.__version__).release[:2]

"""Every back end, by op and in default order. A module is imported when a call first reaches it."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from ._base import Backend

_CLASSES = {
    "rope": {
        "triton": ("_triton_rope", "TritonRope"),
        "torch": ("_torch_rope", "TorchRope"),
    },
    "attention": {
        "aotriton": ("_aotriton", "AotritonAttention"),
        "torch": ("_torch_attention", "TorchAttention"),
    },
}
NAMES = {op: tuple(classes) for op, classes in _CLASSES.items()}


@functools.cache
def load(op: str, name: str) -> Backend[Any, Any]:
    module, class_name = _CLASSES[op][name]
    return getattr(importlib.import_module(f"{__package__}.{module}"), class_name)()

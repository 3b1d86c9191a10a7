"""Every back end, by op and in default order. A module is imported when a call first reaches it."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

from rocm_accel.routing.backend import Backend


class _Row(NamedTuple):
    module: str
    class_name: str
    only_when_named: bool = False


_ROWS = {
    "rope": {
        "aiter": _Row("aiter_hip", "AiterRope"),
        "triton": _Row("triton_backend", "TritonRope"),
        "aiter-triton": _Row("aiter_triton", "AiterTritonRope", only_when_named=True),
        "hub": _Row("aiter_triton", "HubRope", only_when_named=True),
        "torch": _Row("pytorch", "TorchRope"),
    },
    "attention": {
        "aiter": _Row("aiter_hip", "AiterAttention"),
        "aotriton": _Row("aotriton", "AotritonAttention"),
        "aiter-triton": _Row("aiter_triton", "AiterTritonAttention"),
        "hub": _Row("aiter_triton", "HubAttention", only_when_named=True),
        "aotriton-v3": _Row("aotriton_v3", "AotritonV3Attention", only_when_named=True),
        "torch": _Row("pytorch", "TorchAttention"),
    },
}
NAMES = {op: tuple(rows) for op, rows in _ROWS.items()}
DEFAULT_ORDER = {
    op: tuple(name for name, row in rows.items() if not row.only_when_named) for op, rows in _ROWS.items()
}


@functools.cache
def load(op: str, name: str) -> Backend[Any, Any]:
    module, class_name, _ = _ROWS[op][name]
    return getattr(importlib.import_module(f"{__package__}.ops.{op}.backends.{module}"), class_name)()

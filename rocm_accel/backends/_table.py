"""Every back end, by op and in default order. A module is imported when a call first reaches it."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

from ._base import Backend


class _Row(NamedTuple):
    module: str
    class_name: str
    only_when_named: bool = False


_ROWS = {
    "rope": {
        "aiter": _Row("_aiter_rope", "AiterRope"),
        "triton": _Row("_triton_rope", "TritonRope"),
        "aiter-triton": _Row("_aiter_triton_rope", "AiterTritonRope", only_when_named=True),
        "hub": _Row("_aiter_triton_rope", "HubRope", only_when_named=True),
        "torch": _Row("_torch_rope", "TorchRope"),
    },
    "attention": {
        "aiter": _Row("_aiter_attention", "AiterAttention"),
        "aotriton": _Row("_aotriton", "AotritonAttention"),
        "aiter-triton": _Row("_aiter_triton_attention", "AiterTritonAttention"),
        "hub": _Row("_aiter_triton_attention", "HubAttention", only_when_named=True),
        "aotriton-v3": _Row("_aotriton_v3", "AotritonV3Attention", only_when_named=True),
        "torch": _Row("_torch_attention", "TorchAttention"),
    },
}
NAMES = {op: tuple(rows) for op, rows in _ROWS.items()}
DEFAULT_ORDER = {
    op: tuple(name for name, row in rows.items() if not row.only_when_named) for op, rows in _ROWS.items()
}


@functools.cache
def load(op: str, name: str) -> Backend[Any, Any]:
    module, class_name, _ = _ROWS[op][name]
    return getattr(importlib.import_module(f"{__package__}.{module}"), class_name)()

"""PyTorch itself as a host: ``scaled_dot_product_attention`` (SDPA), whoever calls it."""

from __future__ import annotations

from collections.abc import Collection
from typing import ClassVar

from rocm_accel.adapters.base import Adapter
from rocm_accel.settings import Settings

HOST = "torch"


class TorchAdapter(Adapter):
    package = HOST
    versions = ">=2.6,<3"
    ops: ClassVar = {"attention": "math_calls"}

    def patchers(self, ops: Collection[str], settings: Settings) -> dict[str, str]:
        return {op: "all_calls" if op in settings.named else self.ops[op] for op in ops}

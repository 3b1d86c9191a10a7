"""Transformer Engine (TE) as a host: NVIDIA's and ROCm's fork.

The modules beside this one import torch, so each is loaded only once TE has done so itself.
"""

from __future__ import annotations

from typing import ClassVar

from rocm_accel.adapters.base import Adapter, installed_version


class TransformerEngineAdapter(Adapter):
    package = "transformer_engine"
    versions = ">=2.2,<3"
    ops: ClassVar = {"rope": "rope.wrappers", "attention": "attention.wrappers"}
    #: This module imports all those that we patch. It loads before the package has set its version.
    entry = "transformer_engine.pytorch"
    switched_ops = ("rope",)

    def version(self) -> str | None:
        return super().version() or installed_version(self.package)

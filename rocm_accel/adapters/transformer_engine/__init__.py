"""Transformer Engine (TE) as a host: NVIDIA's and ROCm's fork.

The modules beside this one import torch, so each is loaded only once TE has done so itself.
"""

from __future__ import annotations

from types import ModuleType

from rocm_accel.adapters.base import Adapter, installed_version


class TransformerEngineAdapter(Adapter):
    package = "transformer_engine"
    versions = ">=2.2,<3"
    #: It imports every module that we patch, and does so before the package has set its version.
    entry = "transformer_engine.pytorch"

    def version(self) -> str | None:
        return super().version() or installed_version(self.package)

    def watch_modules(self, package: ModuleType) -> None:
        assert self._patches is not None
        if "rope" in self._patches.ops:
            from rocm_accel.adapters.transformer_engine.rope import wrappers

            wrappers.patch(self._patches, self.note)
        if "attention" in self._patches.ops:
            from rocm_accel.adapters.transformer_engine.attention import wrappers as attention_wrappers

            attention_wrappers.patch(self._patches)

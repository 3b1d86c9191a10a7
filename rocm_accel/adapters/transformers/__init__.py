"""Hugging Face transformers as a host.

The modules beside this one import torch, so each is loaded only once transformers has done so itself.
"""

from __future__ import annotations

import os
from types import ModuleType

from rocm_accel.adapters.base import Adapter
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.transformers.rope.early_imports import EarlyImports


class TransformersAdapter(Adapter):
    package = "transformers"
    versions = ">=4.57,<6"

    def watch_modules(self, package: ModuleType) -> None:
        self._early_imports = EarlyImports()
        self.watch("transformers.modeling_utils", self._patch_core)
        for name in _contents(os.path.join(os.path.dirname(package.__file__ or ""), "models")):
            if name.isidentifier() and not name.startswith("_"):
                self.watch(f"transformers.models.{name}", self._watch_models, is_a_gate=True)

    def _watch_models(self, package: ModuleType, patches: Patches) -> None:
        """Listing each of the hundreds of folders at once would double the time of ``enable()``."""
        for file in (file for folder in getattr(package, "__path__", ()) for file in _contents(folder)):
            if file.startswith("modeling_") and file.endswith(".py"):
                self.watch(f"{package.__name__}.{file.removesuffix('.py')}", self._patch_model)

    def _patch_core(self, modeling_utils: ModuleType, patches: Patches) -> None:
        from rocm_accel.adapters.transformers import hub_requests
        from rocm_accel.adapters.transformers.attention import loading, wrappers

        loading.patch(modeling_utils, patches, self.note)
        hub_requests.patch(modeling_utils, patches)
        if "attention" in patches.ops:
            wrappers.patch_registries(modeling_utils, patches, self.note)

    def _patch_model(self, module: ModuleType, patches: Patches) -> None:
        from rocm_accel.adapters.transformers.attention import wrappers
        from rocm_accel.adapters.transformers.rope import wrappers as rope_wrappers

        if "rope" in patches.ops:
            rope_wrappers.patch(module, patches, self.note, self._early_imports)
        if "attention" in patches.ops:
            wrappers.patch_eager(module, patches, self.note)


def _contents(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []

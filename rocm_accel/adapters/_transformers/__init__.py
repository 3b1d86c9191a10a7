"""Hugging Face transformers as a host.

The modules beside this one import torch, so each is loaded only once transformers has done so itself.
"""

from __future__ import annotations

import os
from types import ModuleType

from .._adapter import Adapter
from .._patches import Patches
from ._early_imports import EarlyImports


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
        from . import _attention_seams, _hub_requests, _loading

        _loading.patch(modeling_utils, patches, self.note)
        _hub_requests.patch(modeling_utils, patches)
        if "attention" in patches.ops:
            _attention_seams.patch_registries(modeling_utils, patches, self.note)

    def _patch_model(self, module: ModuleType, patches: Patches) -> None:
        from . import _attention_seams, _rope_seams

        if "rope" in patches.ops:
            _rope_seams.patch(module, patches, self.note, self._early_imports)
        if "attention" in patches.ops:
            _attention_seams.patch_eager(module, patches, self.note)


def _contents(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []

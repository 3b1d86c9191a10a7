"""Hugging Face transformers as a host.

The modules beside this one import torch, so each is loaded only once transformers has done so itself.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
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
        for name in _modeling_modules(package):
            self.watch(name, self._patch_model)

    def _patch_core(self, modeling_utils: ModuleType, patches: Patches) -> None:
        from . import _attention_seams, _hub_requests, _loading

        _loading.patch(modeling_utils, patches, self.note)
        _hub_requests.patch(modeling_utils, patches)
        if "attention" in patches.ops:
            _attention_seams.patch_registries(modeling_utils, patches, self.note)

    def _patch_model(self, module: ModuleType, patches: Patches) -> None:
        from . import _attention_seams, _rope

        if "rope" in patches.ops:
            _rope.patch(module, patches, self.note, self._early_imports)
        if "attention" in patches.ops:
            _attention_seams.patch_eager(module, patches, self.note)


def _modeling_modules(package: ModuleType) -> Iterator[str]:
    models = os.path.join(os.path.dirname(package.__file__ or ""), "models")
    for folder in os.scandir(models) if os.path.isdir(models) else ():
        for file in os.listdir(folder) if folder.is_dir() else ():
            if file.startswith("modeling_") and file.endswith(".py"):
                yield f"transformers.models.{folder.name}.{file.removesuffix('.py')}"

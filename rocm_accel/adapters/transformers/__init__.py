"""Hugging Face transformers as a host.

The modules beside this one import torch, so each is loaded only once transformers has done so itself.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from types import ModuleType
from typing import ClassVar

from rocm_accel.adapters.base import Adapter
from rocm_accel.settings import Settings

HOST = "transformers"
#: Its code counts as the host's own. The kernels library wraps some of the host's functions.
HOST_PACKAGES = (HOST, "kernels")
#: Their layers replace a model's experts when a quantised checkpoint is loaded.
_QUANTISERS = ("transformers.integrations.mxfp4", "transformers.integrations.fbgemm_fp8")


class TransformersAdapter(Adapter):
    """Each patcher may define hooks that take a module and its ``Patches``.

    ``patch_core`` gets ``modeling_utils``, and ``patch_model`` gets each ``modeling_*`` module.
    ``patch_instances`` runs after those, if a model may have been built already.
    """

    package = HOST
    versions = ">=4.57,<6"
    ops: ClassVar = {
        "rope": "rope.wrappers",
        "attention": "attention.wrappers",
        "norm": "norm.wrappers",
        "glu": "glu.wrappers",
        "experts": "experts.wrappers",
        "loss": "loss.wrappers",
        "conv": "conv.wrappers",
        "decode": "decode.wrappers",
    }

    #: These modules were imported before ``modeling_utils``, and wait for it. A patcher that imported it
    #: itself would be only half loaded when its turn came.
    _before_core: list[ModuleType] | None = None

    def patchers(self, ops: Collection[str], settings: Settings) -> dict[str, str]:
        return {
            # Patches are undone in reverse, and instances follow their classes back.
            **({} if settings.disposable else {"accelerate's wrapping": "instance_forwards"}),
            'attn_implementation="rocm_accel"': "attention.loading",
            "the count of slow recurrences": "recurrences",
            **super().patchers(ops, settings),
            **({"low_memory": "low_memory.checkpoints"} if settings.low_memory else {}),
            # It comes last, so that its trial passes go through the ops.
            **({"unpad": "unpad.wrappers"} if settings.unpad else {}),
        }

    def watch_modules(self, entry: ModuleType) -> None:
        self._before_core = []
        self.watch("transformers.modeling_utils", self._patch_core)
        for name in _QUANTISERS:
            self.watch(name, self._patch_model)
        for name in _contents(os.path.join(os.path.dirname(entry.__file__ or ""), "models")):
            if name.isidentifier() and not name.startswith("_"):
                self.watch(f"transformers.models.{name}", self._watch_models, is_a_gate=True)
        if "transformers.modeling_utils" in sys.modules:
            self.patch_ops("patch_instances", entry)

    def _patch_core(self, modeling_utils: ModuleType) -> None:
        self.patch_ops("patch_core", modeling_utils)
        waiting, self._before_core = self._before_core, None
        for module in waiting or ():
            self._patch_model(module)

    def _patch_model(self, module: ModuleType) -> None:
        if self._before_core is None:
            self.patch_ops("patch_model", module)
        else:
            self._before_core.append(module)

    def _watch_models(self, package: ModuleType) -> None:
        """Listing each of the hundreds of folders at once would double the time of ``enable()``."""
        for file in (file for folder in getattr(package, "__path__", ()) for file in _contents(folder)):
            if file.startswith("modeling_") and file.endswith(".py"):
                self.watch(f"{package.__name__}.{file.removesuffix('.py')}", self._patch_model)


def _contents(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []

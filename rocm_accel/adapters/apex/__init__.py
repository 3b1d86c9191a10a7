"""Apex as a host. Its versions say little, so the module's contents decide."""

from __future__ import annotations

import importlib.util
import os
import sys
from types import ModuleType

from rocm_accel.adapters.base import Adapter, installed_version
from rocm_accel.reporting import HostStatus

_MODULE = "apex.transformer.functional.fused_rope"
#: Every Apex has one of these. The ``apex`` on PyPI, a web toolkit, has none.
_LANDMARKS = ("multi_tensor_apply", "normalization", "optimizers", "transformer")


class ApexAdapter(Adapter):
    package = "apex"
    versions = ""
    entry = _MODULE

    def version(self) -> str | None:
        return installed_version(self.package)

    def watch_modules(self, package: ModuleType) -> None:
        from rocm_accel.adapters.apex import rope

        assert self._patches is not None
        if "rope" in self._patches.ops:
            rope.patch(package, self._patches)

    def status(self) -> HostStatus:
        status = super().status()
        if status.state == "waiting" and (reason := self._why_nothing_to_patch()):
            return HostStatus("unsupported", status.version, reason)
        return status

    def _why_nothing_to_patch(self) -> str | None:
        """Judged from the files, because importing Apex can start a build."""
        folders = getattr(sys.modules.get(self.package), "__path__", None)
        if self.package not in sys.modules:
            folders = getattr(importlib.util.find_spec(self.package), "submodule_search_locations", None)

        def has(*path: str) -> bool:
            return any(os.path.exists(os.path.join(folder, *path)) for folder in folders or ())

        if has("transformer", "functional", "fused_rope.py"):
            return None
        if any(map(has, _LANDMARKS)):
            return f"this Apex has no {_MODULE}"
        return "this is an unrelated package named apex, not NVIDIA's or ROCm's Apex"

"""What the back ends over AITER's compiled kernels have in common."""

from __future__ import annotations

import importlib
from fnmatch import fnmatch
from types import ModuleType

import torch

from .. import _device
from . import _aiter_builds, _aiter_install
from ._aiter_install import Install
from ._base import Hazard, Unusable

#: Those that the build of the newest known release accepts.
_ARCHITECTURES = ("gfx90a", "gfx94[012]", "gfx950", "gfx110[0-3]", "gfx115[0-3]", "gfx120[01]", "gfx1250")


class HipKernels:
    def __init__(self, module: str, built_patterns: tuple[str, ...]) -> None:
        """``built_patterns`` match the names of built modules, one pattern for each direction."""
        self._module = module
        self._built_patterns = built_patterns
        self._install: Install | None = None

    @property
    def install(self) -> Install:
        if self._install is None:
            found = _aiter_install.find()
            if isinstance(found, str):
                raise Unusable(found)
            self._install = found
        return self._install

    def refusals(self, device: torch.device) -> list[str]:
        if _device.platform(device) != "rocm":
            return ["needs an AMD GPU"]
        if reason := _aiter_install.why_unusable():
            return [reason]
        architecture = _device.architecture(device)
        if self.install.is_known() and not any(fnmatch(architecture, known) for known in _ARCHITECTURES):
            return [f"{self.install} does not build for {architecture}"]
        return []

    def why_not_built(self) -> str | None:
        """A quick look. Only the trial can tell whether the very modules of a call are there."""
        built = self.install.built_modules()
        if all(any(fnmatch(name, pattern) for name in built) for pattern in self._built_patterns):
            return _aiter_builds.why_it_would_rebuild()
        return f"its kernels are not built: {_aiter_builds.BUILD_REMEDY}"

    def hazard(self, scope: object) -> Hazard:
        return _aiter_builds.hazard(self.install, f"{self._module} {scope}", runs_kernels=True)

    def load(self) -> ModuleType:
        # Some releases swallow the errors of their own import, and come up without any HIP op.
        if not hasattr(importlib.import_module("aiter"), "rope_fwd"):
            raise Unusable(
                f"{self.install} came up without its HIP ops: check that ROCm and hipcc are installed"
            )
        return importlib.import_module(self._module)

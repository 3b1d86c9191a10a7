"""What the back ends over AITER's compiled kernels have in common."""

from __future__ import annotations

import importlib
from types import ModuleType

import torch

from .. import _device
from . import _aiter_builds, _aiter_install
from ._aiter_install import Install
from ._base import Hazard, Unusable

_PYTHON_MODULES = {"rope": "aiter.ops.rope", "attention": "aiter.ops.mha"}


class HipKernels:
    def __init__(self, op: str) -> None:
        self._op, self._module = op, _PYTHON_MODULES[op]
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
        return [*filter(None, [self.install.why_not_for(_device.architecture(device))])]

    def why_not_built(self) -> str | None:
        if self.install.has_built(self._op):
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

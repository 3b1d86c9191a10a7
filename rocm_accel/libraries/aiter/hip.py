"""What the back ends over AITER's compiled kernels have in common."""

from __future__ import annotations

import importlib
from types import ModuleType

import torch

from rocm_accel import devices
from rocm_accel.libraries.aiter import builds, installation
from rocm_accel.libraries.aiter.installation import Install
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.reasons import NEEDS_AMD_GPU, Code, Reason, Unusable

_PYTHON_MODULES = {"rope": "aiter.ops.rope", "attention": "aiter.ops.mha"}


class HipKernels:
    def __init__(self, op: str) -> None:
        self._op, self._module = op, _PYTHON_MODULES[op]
        self._install: Install | None = None

    @property
    def install(self) -> Install:
        if self._install is None:
            found = installation.find()
            if isinstance(found, Reason):
                raise Unusable(found.text, found.remedy)
            self._install = found
        return self._install

    def refusals(self, device: torch.device) -> list[Reason]:
        if devices.platform(device) != "rocm":
            return [NEEDS_AMD_GPU]
        if reason := installation.why_unusable():
            return [reason]
        return [*filter(None, [self.install.why_not_for(devices.architecture(device))])]

    def why_not_built(self) -> list[Reason]:
        if self.install.has_built(self._op):
            return [*filter(None, [builds.why_it_would_rebuild()])]
        return [Reason(Code.NOT_BUILT, "its kernels are not built", builds.BUILD_REMEDY)]

    def hazard(self, scope: object) -> Hazard:
        return builds.hazard(self.install, f"{self._module} {scope}", runs_kernels=True)

    def load(self) -> ModuleType:
        # Some releases swallow the errors of their own import, and come up without any HIP op.
        if not hasattr(importlib.import_module("aiter"), "rope_fwd"):
            raise Unusable(
                f"{self.install} came up without its HIP ops: check that ROCm and hipcc are installed"
            )
        return importlib.import_module(self._module)

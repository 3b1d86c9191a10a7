"""What the back ends over AITER's compiled kernels have in common."""

from __future__ import annotations

import fnmatch
import functools
import importlib
from types import ModuleType

import torch

from rocm_accel.libraries.aiter import builds, installation
from rocm_accel.libraries.aiter.installation import Install
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.reporting.reasons import NEEDS_AMD_GPU, Code, Reason, Unusable
from rocm_accel.system import devices


class HipKernels:
    """A back end named ``aiter`` keeps this as ``kernels``, where ``warmup`` and ``doctor`` look for it."""

    def __init__(self, module: str, built_as: tuple[str, ...]) -> None:
        """``module`` is AITER's Python module, and ``built_as`` has patterns for its compiled ones."""
        self._module, self._built_as = module, built_as

    @functools.cached_property
    def install(self) -> Install:
        return installation.require()

    def refusals(self, device: torch.device) -> list[Reason]:
        if devices.platform(device) != "rocm":
            return [NEEDS_AMD_GPU]
        return [*filter(None, [self.why_not_for(devices.architecture(device))])]

    def why_not_for(self, architecture: str) -> Reason | None:
        """Say why these kernels could not be used on such a GPU, even once they were built."""
        return installation.why_unusable() or self.install.why_not_for(architecture)

    def is_built(self) -> bool:
        """Judge by file names. Only a trial can tell whether the very modules that a call needs are built."""
        built = self.install.built_modules()
        return all(fnmatch.filter(built, pattern) for pattern in self._built_as)

    def why_not_built(self) -> list[Reason]:
        if self.is_built():
            return [*filter(None, [builds.why_it_would_rebuild()])]
        return [Reason(Code.NOT_BUILT, "its kernels are not built", builds.BUILD_REMEDY)]

    def hazard(self, scope: object) -> Hazard:
        return builds.hazard(self.install, f"{self._module} {scope}", runs_kernels=True)

    def load(self) -> ModuleType:
        import_aiter(self.install)
        return importlib.import_module(self._module)


def import_aiter(install: Install) -> None:
    install.find_builds_at_import()
    # Some releases swallow the errors of their own import, and come up without any HIP op.
    if not hasattr(importlib.import_module("aiter"), "compile_ops"):
        if builds.failures:
            raise builds.error_of(next(iter(builds.failures)))
        raise Unusable(f"{install} came up without its HIP ops", "check that ROCm and hipcc are installed")

"""Where AITER's Triton kernels come from: an installed AITER, or the Hugging Face Hub."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from types import ModuleType

import torch

from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.aiter import builds, installation
from rocm_accel.libraries.aiter.installation import Install, Trait
from rocm_accel.libraries.binding import import_first
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.reporting.reasons import Code, Reason, Unusable, opt_in, unavailable
from rocm_accel.system import devices
from rocm_accel.system.errors import summary

#: These releases have no AITER_TRITON_ONLY, so importing them always builds the core module.
_IMPORT_ALWAYS_BUILDS = Trait(until=(0, 1, 16))
#: The Hub's builds do not say which release they were cut from. They have this one's defects.
_HUB_RELEASE = (0, 1, 11)


class Source(ABC):
    def refusals(self, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> list[Reason]:
        return triton_runtime.refusals(device, dtypes) or self.why_absent()

    @abstractmethod
    def why_absent(self) -> list[Reason]: ...

    @abstractmethod
    def load(self) -> ModuleType: ...

    @abstractmethod
    def has(self, trait: Trait) -> bool: ...

    def needs_naming(self, device: torch.device) -> Reason | None:
        """Say why these kernels run only if the user names their back end."""
        return None

    def hazard(self) -> Hazard | None:
        return None

    def configs(self, *patterns: str) -> list[Path]:
        """List the matching files of launch settings, relative to their folder, without loading anything."""
        return []


class Installed(Source):
    def __init__(self, *paths: str, having: str) -> None:
        """``paths`` are where releases keep a module, and ``having`` is a function that it is known by."""
        self._paths, self._having = paths, having

    @functools.cached_property
    def _install(self) -> Install:
        return installation.require()

    def why_absent(self) -> list[Reason]:
        return [found] if isinstance(found := installation.find(), Reason) else []

    def load(self) -> ModuleType:
        self._install.find_builds_at_import()
        return import_first(*self._paths, having=self._having)

    def has(self, trait: Trait) -> bool:
        return self._install.has(trait)

    def needs_naming(self, device: torch.device) -> Reason | None:
        if devices.platform(device) != "rocm":
            return opt_in("needs an AMD GPU")
        skips_build = os.environ.get("AITER_TRITON_ONLY") == "1" and not self.has(_IMPORT_ALWAYS_BUILDS)
        if skips_build or "aiter" in sys.modules:
            return None
        if any(name.startswith(installation.CORE_PREFIX) for name in self._install.built_modules()):
            return builds.why_it_would_rebuild()
        return Reason(Code.NOT_BUILT, "importing AITER would build its core module", builds.BUILD_REMEDY)

    def hazard(self) -> Hazard | None:
        return None if "aiter" in sys.modules else builds.hazard(self._install, "import", runs_kernels=False)

    def configs(self, *patterns: str) -> list[Path]:
        if self.why_absent():
            return []
        folder = self._install.folder / "ops/triton/configs"
        return [path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern)]


class Hub(Source):
    """Only the kernels' own modules are used. The entry points above them give every row the first row's
    positions, have no RoPE gradient, and call the sinks by a name that transformers does not pass."""

    def __init__(self, name: str, versions: tuple[int, ...], submodule: str, having: str) -> None:
        """The first of ``versions`` that can be downloaded is used."""
        self._repository, self._versions = f"kernels-community/{name}", versions
        self._submodule, self._having = submodule, having

    def why_absent(self) -> list[Reason]:
        missing = unavailable("needs the kernels library", "pip install kernels")
        return [] if importlib.util.find_spec("kernels") else [missing]

    def load(self) -> ModuleType:
        import kernels

        for version in self._versions:
            try:
                package = kernels.get_kernel(self._repository, version=version)
                return import_first(f"{package.__name__}.{self._submodule}", having=self._having)
            except Exception as error:
                cause = summary(error)
        raise Unusable(
            f"cannot get version {' or '.join(map(str, self._versions))} of {self._repository} ({cause})",
            f"when offline, copy in a Hub cache that has it, or set LOCAL_KERNELS={self._repository}=FOLDER",
        )

    def has(self, trait: Trait) -> bool:
        return trait.is_in(_HUB_RELEASE)

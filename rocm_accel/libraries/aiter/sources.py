"""Where AITER's Triton kernels come from: an installed AITER, or the Hugging Face Hub."""

from __future__ import annotations

import importlib.util
import os
import sys
from abc import ABC, abstractmethod
from types import ModuleType

import torch

from rocm_accel import devices
from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.aiter import builds, installation
from rocm_accel.libraries.aiter.installation import Install, Trait
from rocm_accel.libraries.binding import import_first
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.reasons import Code, Reason, Unusable, opt_in, unavailable

#: The function by which each op's module is known.
_MARKS = {"rope": "_rope_fwd", "attention": "_flash_attn_forward"}


class Source(ABC):
    def refusals(self, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> list[Reason]:
        return triton_runtime.refusals(device, dtypes) or self.why_absent()

    @abstractmethod
    def why_absent(self) -> list[Reason]: ...

    @abstractmethod
    def load(self, op: str) -> ModuleType: ...

    @abstractmethod
    def has(self, trait: Trait) -> bool: ...

    def needs_naming(self, device: torch.device) -> Reason | None:
        return None

    def hazard(self) -> Hazard | None:
        return None


class Installed(Source):
    _PATHS = (
        ("rope", "aiter.ops.triton.rope.rope"),
        ("rope", "aiter.ops.triton.rope"),
        ("attention", "aiter.ops.triton.attention.mha"),
        ("attention", "aiter.ops.triton.mha"),
    )

    def __init__(self) -> None:
        self._found = installation.find()

    @property
    def _install(self) -> Install:
        if isinstance(self._found, Reason):
            raise Unusable(self._found.text, self._found.remedy)
        return self._found

    def why_absent(self) -> list[Reason]:
        return [self._found] if isinstance(self._found, Reason) else []

    def load(self, op: str) -> ModuleType:
        return import_first(*(path for path_op, path in self._PATHS if path_op == op), having=_MARKS[op])

    def has(self, trait: Trait) -> bool:
        return self._install.has(trait)

    def needs_naming(self, device: torch.device) -> Reason | None:
        if devices.platform(device) != "rocm":
            return opt_in("needs an AMD GPU")
        if "aiter" in sys.modules:
            return None
        if os.environ.get("AITER_TRITON_ONLY") == "1" and not self.has(Trait.IMPORT_ALWAYS_BUILDS):
            return None
        if any(name.startswith(installation.CORE_PREFIX) for name in self._install.built_modules()):
            return builds.why_it_would_rebuild()
        return Reason(Code.NOT_BUILT, "importing AITER would build its core module", builds.BUILD_REMEDY)

    def hazard(self) -> Hazard | None:
        return None if "aiter" in sys.modules else builds.hazard(self._install, "import", runs_kernels=False)


class Hub(Source):
    """Only the kernels' own modules are used. The entry points above them give every row the first row's
    positions, have no RoPE gradient, and call the sinks by a name that transformers does not pass."""

    _KERNELS = (
        ("rope", "kernels-community/aiter-rope", 2, "rope"),
        ("attention", "kernels-community/aiter-flash-attn", 1, "mha"),
    )

    def why_absent(self) -> list[Reason]:
        return (
            []
            if importlib.util.find_spec("kernels")
            else [unavailable("needs the kernels library", "pip install kernels")]
        )

    def load(self, op: str) -> ModuleType:
        import kernels

        repository, version, submodule = next(kernel[1:] for kernel in self._KERNELS if kernel[0] == op)
        try:
            package = kernels.get_kernel(repository, version=version)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise Unusable(
                f"cannot get version {version} of {repository} ({cause}). Without access to the Hub, "
                f"fill its cache elsewhere, or set LOCAL_KERNELS={repository}=FOLDER"
            ) from error
        return import_first(f"{package.__name__}.{submodule}", having=_MARKS[op])

    def has(self, trait: Trait) -> bool:
        # The published builds say nothing of the release that they were cut from.
        return trait is Trait.TRITON_NEEDS_POWER_OF_TWO

"""What a measurement or a verdict on this machine depends on."""

from __future__ import annotations

import importlib.util

import torch

from rocm_accel.libraries import aotriton_install
from rocm_accel.libraries.aiter import installation
from rocm_accel.reporting.reasons import Reason
from rocm_accel.system import devices


def describe(device: torch.device) -> dict[str, str | None]:
    aiter = installation.find()
    aotriton = aotriton_install.find() if torch.version.hip else None
    facts = {
        "architecture": devices.architecture(device),
        "torch": torch.__version__,
        "rocm": torch.version.hip,
        "triton": importlib.util.find_spec("triton") and _triton_version(),
        "aiter": None if isinstance(aiter, Reason) else aiter.version or "unknown",
        "aotriton": aotriton and ".".join(map(str, aotriton.version)),
    }
    return {
        name: None if fact is None else " ".join(str(fact).lower().split()) for name, fact in facts.items()
    }


def _triton_version() -> str:
    # The module is asked, since its distribution has had several names.
    try:
        return importlib.import_module("triton").__version__
    except Exception:
        return "broken"

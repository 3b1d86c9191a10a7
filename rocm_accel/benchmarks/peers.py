"""Finding the libraries that we are compared with."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from types import ModuleType

import torch

from rocm_accel.libraries.aiter import installation
from rocm_accel.measuring.comparison import Setup
from rocm_accel.reporting.reasons import Reason

OURS = "rocm_accel"
OURS_IN_TE = f"{OURS} in TE"


def is_installed(package: str, setup: Setup) -> bool:
    """Peers are GPU libraries. One that is installed but broken gets a row that says so."""
    return setup.device.type == "cuda" and importlib.util.find_spec(package) is not None


def has_aiter(device: torch.device) -> bool:
    return device.type == "cuda" and not isinstance(installation.find(), Reason)


def first_module(*names: str) -> ModuleType:
    """A peer's module, whose path differs by version."""
    for name in names[:-1]:
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(name)
    return importlib.import_module(names[-1])

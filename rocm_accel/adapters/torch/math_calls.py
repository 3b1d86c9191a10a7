"""By default only SDPA's math kernel is patched, so a call that torch fuses runs none of our code."""

from __future__ import annotations

from types import ModuleType

from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.torch.dispatcher import intercept
from rocm_accel.system.torch_internals import math_sdpa


def patch(torch: ModuleType, patches: Patches) -> None:
    intercept(math_sdpa, "math_call", patches)

"""The faults that users have reported of fla, whose delta rule transformers calls, on AMD GPUs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from rocm_accel.adapters.base import installed_version
from rocm_accel.reporting.findings import Finding
from rocm_accel.system.versions import is_outside

_RDNA = ("gfx10", "gfx11", "gfx120")
_UPGRADE = "pip install --upgrade fla-core, and flash-linear-attention too if you have it"


def findings(architectures: Sequence[str]) -> Iterator[Finding]:
    version = installed_version("fla-core") or installed_version("flash-linear-attention")
    if version is None or not any(name.startswith("gfx") for name in architectures):
        return
    # https://github.com/fla-org/flash-linear-attention/pull/751
    if any(name.startswith(_RDNA) for name in architectures) and is_outside(version, ">=0.4.2"):
        message = f"fla {version} asks for more shared memory than a Radeon has, so its delta rule can fail"
        yield Finding("problem", "old-fla", message, _UPGRADE)
    # https://github.com/unslothai/unsloth/pull/5434. From 0.5.2, fla leaves TileLang alone without nvcc.
    uses_tilelang = installed_version("tilelang") and os.environ.get("FLA_TILELANG") != "0"
    if uses_tilelang and not is_outside(version, ">=0.5,<0.5.2"):
        message = f"fla {version} gives its backward pass to TileLang, which has crashed there on AMD GPUs"
        yield Finding("problem", "fla-tilelang", message, f"set FLA_TILELANG=0, or {_UPGRADE}")
    # Unsloth met both on a gfx1151 with Triton 3.6, and works around them in unsloth_zoo's fla_vendor.py.
    if any(name.startswith("gfx11") for name in architectures):
        message = (
            "on RDNA3, fla's delta rule has crashed or hung in fp32, and Kimi's variant has failed to compile"
        )
        remedy = "run Qwen3.5 and its relatives in bf16 or fp16; if Kimi Linear fails, uninstall fla"
        yield Finding("advice", "fla-rdna3", message, remedy)

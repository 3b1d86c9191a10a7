"""Faster transformer training and serving on AMD GPUs, in less memory, with the same results.

The names in ``__all__`` are the whole public interface. Every submodule is private.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_accel import registry
from rocm_accel.control import disable, enable, report
from rocm_accel.reporting.report import Report
from rocm_accel.version import __version__ as __version__

if TYPE_CHECKING:
    from rocm_accel.ops.attention.api import attention
    from rocm_accel.ops.conv.api import causal_conv
    from rocm_accel.ops.experts.api import experts
    from rocm_accel.ops.glu.api import glu
    from rocm_accel.ops.lora.api import lora_linear
    from rocm_accel.ops.loss.api import linear_cross_entropy
    from rocm_accel.ops.norm.api import rms_norm
    from rocm_accel.ops.rope.api import rope

__all__ = [
    "Report",
    "attention",
    "causal_conv",
    "disable",
    "enable",
    "experts",
    "glu",
    "linear_cross_entropy",
    "lora_linear",
    "report",
    "rms_norm",
    "rope",
]
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The ops need torch, which importing this package must not load.
        for op in registry.OPS:
            if registry.op(op).function == name:
                globals()[name] = function = registry.public_function(op)
                return function
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

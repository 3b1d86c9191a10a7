"""Faster RoPE and attention for transformer models on AMD GPUs, with the same results.

The names in ``__all__`` are the whole public interface. Every submodule is private.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._control import disable, enable, report
from ._report import Report

if TYPE_CHECKING:
    from .ops._attention_api import attention
    from .ops._rope_api import rope

__all__ = ["Report", "attention", "disable", "enable", "report", "rope"]
__version__ = "0.1.0"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The ops need torch, which importing this package must not load.
        if name == "rope":
            from .ops._rope_api import rope as op
        elif name == "attention":
            from .ops._attention_api import attention as op
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = op
        return op

"""Whether AITER's HIP RoPE kernels are within reach."""

from __future__ import annotations

from rocm_accel.libraries.aiter import installation
from rocm_accel.libraries.aiter.hip import HipKernels


def why_rope_is_unusable() -> str | None:
    """AITER is imported only after its files have shown that it is AMD's, and recent enough."""
    if reason := installation.why_unusable():
        return reason
    try:
        HipKernels("rope").load()
    except Exception as error:
        # Without a working ROCm, the import raises RuntimeError or KeyError, not ImportError.
        return f"importing it failed ({type(error).__name__}: {error})"
    return None

"""Reading an error that a library or a child process raised."""

from __future__ import annotations


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def is_out_of_memory(error: Exception) -> bool:
    """Only words can tell, since HIP raises a plain RuntimeError and a child process sends only text."""
    words = f"{type(error).__name__}: {error}"
    return any(sign in words for sign in ("MemoryError", "out of memory", "BLAS_STATUS_ALLOC_FAILED"))

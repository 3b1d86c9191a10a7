"""One trial of one back end, in whichever process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rocm_accel.ops.attention import trial
from rocm_accel.ops.rope import trial as rope_trial
from rocm_accel.routing.backend import Backend

_TRIALS: dict[str, Callable[[Any, Any, torch.Generator], None]] = {
    "rope": rope_trial.run,
    "attention": trial.run,
}


def run(op: str, backend: Backend[Any, Any], kind: Any) -> None:
    # Unseeded, so that a kernel which writes nothing cannot find an earlier answer in recycled memory.
    generator = torch.Generator("cpu")
    generator.seed()
    with torch.cuda.device(kind.device if kind.device.type == "cuda" else -1):
        backend.prepare(kind)
        _TRIALS[op](backend, kind, generator)


def is_out_of_memory(error: Exception) -> bool:
    """Judged by its words, since one from a child process has nothing else."""
    words = f"{type(error).__name__}: {error}"
    return "MemoryError" in words or "out of memory" in words

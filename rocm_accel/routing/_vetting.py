"""A back end's first call of each kind is a small trial against float64."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .. import _device
from .._threads import on_fresh_thread
from ..backends import _table
from . import _attention_trial, _rope_trial
from ._tolerance import WrongResult

_TRIALS: dict[str, Callable[[Any, Any, torch.Generator], None]] = {
    "rope": _rope_trial.run,
    "attention": _attention_trial.run,
}

_lock = threading.Lock()
_verdicts: dict[Hashable, str | None] = {}
_warned: set[tuple[str, str]] = set()


def verdict(op: str, name: str, kind: Any) -> str | None:
    """Why the back end is barred from this kind of call, or None if it passed."""
    with _lock:
        if (name, kind) not in _verdicts:
            if _device.is_capturing(kind.device):
                return "not vetted yet, and vetting cannot run during graph capture"
            _verdicts[name, kind] = on_fresh_thread(lambda: _try(op, name, kind))
        failure = _verdicts[name, kind]
    if failure and (op, name) not in _warned:
        _warned.add((op, name))
        message = f"rocm_accel: the {op} back end {name!r} is barred from this kind of call: it {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return failure


def _try(op: str, name: str, kind: Any) -> str | None:
    # Unseeded, so that a kernel which writes nothing cannot find an earlier answer in recycled memory.
    generator = torch.Generator("cpu")
    generator.seed()
    try:
        with torch.cuda.device(kind.device if kind.device.type == "cuda" else -1):
            _TRIALS[op](_table.load(op, name), kind, generator)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except WrongResult as wrong:
        return f"failed vetting: {wrong}"
    except Exception as error:
        if "out of memory" in str(error):
            raise
        first_line = str(error).strip().partition("\n")[0]
        return f"failed vetting: {type(error).__name__}: {first_line}"
    return None

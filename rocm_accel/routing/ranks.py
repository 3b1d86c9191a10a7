"""Noticing that the ranks of a job run one kind of call on different back ends.

A collective would hang, since ranks meet their kinds at different times or never. So the first rank to
choose leaves its choice in the job's store, and each later one compares, on a thread that no call waits for.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

from rocm_accel.system import torch_internals
from rocm_accel.system.process_hooks import after_fork

_EXIT_SECONDS = 2.0

#: Each thread is kept under its key in the store, to show that its kind has been compared.
_comparisons: dict[str, threading.Thread] = {}
_warned: dict[str, str] = {}
#: A forked worker shares its parent's connection to the store, and must not talk over it.
_parent_s_group: object = None


def compare(host: str, op: str, kinds: Sequence[Any], backend: str, *circumstances: object) -> None:
    """Compares a new route. Only a process's first choice counts, as ``enable()`` may change later ones.

    ``circumstances`` are whatever else may rightly change the choice.
    """
    # The store has no public accessor, and no failure to compare is worth ending a job for.
    with contextlib.suppress(Exception):
        if (group := _group()) is None or group is _parent_s_group:
            return
        import hashlib

        distributed = sys.modules["torch.distributed"]
        # torchrun's store outlives a restart of the ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        anywhere = [kind._replace(device=kind.device.type) for kind in kinds]
        digest = hashlib.sha256(repr((attempt, host, op, anywhere, circumstances)).encode()).hexdigest()
        store, key = torch_internals.default_store(), f"rocm_accel/{digest}"
        arguments = (store, key, host, op, str(distributed.get_rank()), backend)
        thread = threading.Thread(target=_exchange, args=arguments, name="rocm_accel-ranks", daemon=True)
        if _comparisons.setdefault(key, thread) is thread:
            thread.start()


def _group() -> object:
    distributed = sys.modules.get("torch.distributed")
    return getattr(getattr(distributed, "group", None), "WORLD", None)


def _exchange(store: Any, key: str, host: str, op: str, rank: str, backend: str) -> None:
    try:
        first_rank, first_backend = store.compare_set(key, "", f"{rank} {backend}").decode().split()
    except Exception:
        return
    if first_backend != backend and _warned.setdefault(op, key) == key:
        message = (
            f"rocm_accel: ranks differ on the same kind of {op} call ({host}): rank {rank} runs it on "
            f"{backend!r}, and rank {first_rank} on {first_backend!r}. Their speed and rounding may differ. "
            "ROCM_ACCEL_REPORT gives each rank's reasons."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@atexit.register
def _finish() -> None:
    """A thread that came back from the store while Python shuts down would abort the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in filter(threading.Thread.is_alive, list(_comparisons.values())):
        thread.join(max(deadline - time.monotonic(), 0))


def _note_parent_s_group() -> None:
    global _parent_s_group
    _parent_s_group = _group()


after_fork(_note_parent_s_group)

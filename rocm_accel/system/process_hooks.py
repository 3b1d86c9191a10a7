"""Running code when a process forks or ends. A forked worker skips ``atexit``."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable

_callbacks: dict[str, Callable[[], None]] = {}


def at_exit(name: str, callback: Callable[[], None] | None) -> None:
    """Set the callback that runs under this name when the process ends. None removes it."""
    _callbacks.pop(name, None)
    if callback is not None:
        _callbacks[name] = callback


def after_fork(callback: Callable[[], None]) -> None:
    # Windows has no fork.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def _run() -> None:
    while _callbacks:
        _callbacks.popitem()[1]()


def _in_a_fork() -> None:
    # multiprocessing drops the finalizers that a worker inherits, then calls these.
    if _callbacks and (util := sys.modules.get("multiprocessing.util")):
        util.register_after_fork(_run, lambda run: util.Finalize(None, run, exitpriority=0))


atexit.register(_run)
after_fork(_in_a_fork)

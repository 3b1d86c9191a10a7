"""Keeping the threads that generate out of each other's captures.

A thread that draws a random number while another begins a capture gets an error from torch.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from rocm_accel.system.process_hooks import after_fork

#: Another thread may be in a long prompt, or in user code that waits for this one.
_PATIENCE_SECONDS = 0.25


class _Turns:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._running: set[int] = set()
        self._is_claimed = False

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.get_ident() not in self._running:
                stack.callback(self._stop)
                self._start()
            yield

    def give_way(self) -> None:
        """Waits while another thread captures. A generating thread calls this between its steps."""
        if self._is_claimed:
            self._stop()
            self._start()

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Says whether all other generating threads have given way. They wait until the end of the block."""
        with contextlib.ExitStack() as stack:
            with self._changed:
                self._stop()
                self._changed.wait_for(lambda: not self._is_claimed)
                stack.callback(self._resume)
                self._is_claimed = True
                is_alone = self._changed.wait_for(lambda: not self._running, _PATIENCE_SECONDS)
            yield is_alone

    def _start(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_claimed)
            self._running.add(threading.get_ident())

    def _stop(self) -> None:
        with self._changed:
            self._running.discard(threading.get_ident())
            self._changed.notify_all()

    def _resume(self) -> None:
        with self._changed:
            self._is_claimed = False
            self._running.add(threading.get_ident())
            self._changed.notify_all()


turns = _Turns()
after_fork(turns.reset)

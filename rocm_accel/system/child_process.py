"""Calling code that can abort or hang in a child process, with a time limit."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from rocm_accel.settings import TE_SWITCH
from rocm_accel.system.errors import summary

GRACE_SECONDS = 5.0
#: This is long enough to import torch from a slow network drive and reach the GPU.
START_SECONDS = 600.0
# ``python -c`` puts the working directory on the path, where the child could find modules that we would not.
_START = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as child; child._serve()"

Result = TypeVar("Result")


class ChildFailed(Exception):
    def __init__(self, how: Literal["raised", "ended", "hung"], detail: str) -> None:
        super().__init__(how, detail)
        self.how, self.detail = how, detail

    def __str__(self) -> str:
        return f"the process ended ({self.detail})" if self.how == "ended" else self.detail


class Child(contextlib.AbstractContextManager["Child"]):
    """The process starts on the first call, and again after a failure, which may spoil its GPU context."""

    def __init__(
        self, variables: Mapping[str, str] | None = None, cancelled: threading.Event | None = None
    ) -> None:
        """Once ``cancelled`` is set, a call raises ``KeyboardInterrupt``, on whatever thread it waits."""
        self._variables, self._cancelled = variables or {}, cancelled or threading.Event()
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None

    def __exit__(self, *error: object) -> None:
        self.stop()

    def call(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        process, connection, log = self._running = self._running or self._start()
        try:
            connection.send((function, arguments))
            deadline = time.monotonic() + seconds
            while not self._cancelled.is_set() and not connection.poll(0.1):
                if time.monotonic() > deadline:
                    raise ChildFailed("hung", f"no answer in {seconds:.0f} s")
            self._heed_cancellation()
            returned, answer = connection.recv()
            if returned:
                return answer
            failure = ChildFailed("raised", answer)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            failure = ChildFailed("ended", _last_words(process.returncode or 0, log))
        except ChildFailed as error:
            failure = error
        self.stop()
        # A scheduler signals every process of a job, and that is no failure of the child's.
        self._heed_cancellation()
        raise failure

    def _heed_cancellation(self) -> None:
        if self._cancelled.is_set():
            raise KeyboardInterrupt

    def stop(self) -> None:
        """End the process and its compilers. SIGTERM comes first, so that a build gives up its lock."""
        if self._running is None:
            return
        (process, connection, log), self._running = self._running, None
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal_number)
                    process.wait(GRACE_SECONDS)
        connection.close()
        log.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection, IO[bytes]]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ROCM_ACCEL", TE_SWITCH))}
        path = os.pathsep.join([*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])])
        ours, theirs = Pipe()
        log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**inherited, "PYTHONPATH": path, **self._variables},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return process, ours, log


def _last_words(code: int, log: IO[bytes]) -> str:
    log.seek(0)
    last_line = "".join(log.read().decode(errors="replace").strip().splitlines()[-1:])[:200]
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    return f"{how}: {last_line}" if last_line else str(how)


def _serve() -> None:
    import resource

    descriptor, parent = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    while True:
        # Between calls there is nothing to unwind, and tearing torch down takes a second.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        connection.poll(None)
        # An exit unwinds a build, which then removes its own lock.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        answer: tuple[bool, Any]
        try:
            function, arguments = connection.recv()
            answer = True, function(*arguments)
        except Exception as error:
            answer = False, summary(error)
        connection.send(answer)


def _end_with(parent: int) -> None:
    """End this process when its parent ends, because a hung child would then hold the GPU for ever."""
    while os.getppid() == parent:
        time.sleep(1)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        os.killpg(os.getpid(), signal_number)
        time.sleep(GRACE_SECONDS)

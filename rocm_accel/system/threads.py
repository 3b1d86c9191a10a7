"""Running code outside the caller's torch modes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def on_fresh_thread(function: Callable[[], Result]) -> Result:
    """Autocast, inference mode, checkpointing hooks and default devices are all local to a thread."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor: those refuse work once the main thread has ended, while others may still serve.
    thread = threading.Thread(target=run, name="rocm_accel-trial")
    thread.start()
    thread.join()
    return outcome.result()

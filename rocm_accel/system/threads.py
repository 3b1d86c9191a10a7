"""Running code outside the caller's torch modes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def on_fresh_thread(function: Callable[[], Result]) -> Result:
    """Call the function on a new thread, which has no autocast, inference mode, hooks or default device."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would refuse work once the main thread has ended, while other threads may still serve.
    thread = threading.Thread(target=run, name="rocm_accel-trial")
    thread.start()
    thread.join()
    return outcome.result()

"""Running a host's code so that the SDPA and Megatron RoPE calls inside it are neither routed nor counted.

The outer call has been counted already. It may have been left to the host on purpose, as when both passes
of a checkpoint have to drop the same weights.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling


class _Thread(threading.local):
    is_running = False


thread = _Thread()


def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or thread.is_running:
        return function(*args, **kwargs)
    thread.is_running = True
    try:
        return function(*args, **kwargs)
    finally:
        thread.is_running = False

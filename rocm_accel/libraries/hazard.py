"""How a library says that it should be tried in a child process first."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Hazard(NamedTuple):
    """Code that can abort the process, hang, or start a build."""

    package: str
    #: All that the trial's verdict depends on, apart from the GPU and torch.
    identity: tuple[str, ...]
    #: Whether its kernels are in doubt, or only its import.
    runs_kernels: bool
    #: For code that compiles itself: called in the child first, and told whether it may build.
    guard: Callable[[bool], None] | None = None

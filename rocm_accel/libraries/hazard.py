"""How a library says that it should be tried in a child process first."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Hazard(NamedTuple):
    """Code that can abort the process, hang, or start a build."""

    package: str
    #: The trial's verdict is stored under this, together with the GPU and torch's version.
    identity: tuple[str, ...]
    #: If this is false, the trial only imports the package.
    runs_kernels: bool
    #: A package that compiles itself has a guard. The child calls it first, and says whether it may build.
    guard: Callable[[bool], None] | None = None

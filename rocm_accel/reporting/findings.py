"""What ``doctor`` reports. A back end adds its own through a method ``findings(device)``."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    #: Advice costs speed at most, and leaves the exit code alone.
    severity: Literal["problem", "advice"]
    code: str
    message: str
    remedy: str

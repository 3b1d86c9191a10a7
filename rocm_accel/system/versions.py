"""Comparing a host's version with a supported range."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version


def is_outside(version: str | None, supported: str) -> bool:
    """An unreadable version counts as supported, and a development build as the release that it leads to."""
    try:
        return Version(version or "").base_version not in SpecifierSet(supported)
    except InvalidVersion:
        return False

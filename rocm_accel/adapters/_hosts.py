"""Every host, by the name that users give it."""

from __future__ import annotations

from collections.abc import Collection

from .._report import HostStatus
from ._adapter import Adapter, PlannedAdapter
from ._transformers import TransformersAdapter

ADAPTERS: dict[str, Adapter] = {
    "transformers": TransformersAdapter(),
    "transformer_engine": PlannedAdapter("transformer_engine"),
    "apex": PlannedAdapter("apex"),
}


def apply(hosts: Collection[str], why_off: str, ops: frozenset[str] = frozenset()) -> None:
    """Patch these ops in these hosts, and restore everything else."""
    for name, adapter in ADAPTERS.items():
        if name in hosts:
            adapter.install(ops)
        else:
            adapter.remove(why_off)


def statuses() -> dict[str, HostStatus]:
    return {name: adapter.status() for name, adapter in ADAPTERS.items()}

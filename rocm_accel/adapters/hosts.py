"""Every host, by the name that users give it."""

from __future__ import annotations

from collections.abc import Mapping

from rocm_accel.adapters.apex import ApexAdapter
from rocm_accel.adapters.base import Adapter
from rocm_accel.adapters.transformer_engine import TransformerEngineAdapter
from rocm_accel.adapters.transformers import TransformersAdapter
from rocm_accel.reporting import HostStatus

ADAPTERS: dict[str, Adapter] = {
    "transformers": TransformersAdapter(),
    "transformer_engine": TransformerEngineAdapter(),
    "apex": ApexAdapter(),
}


def apply(wanted: Mapping[str, frozenset[str] | str]) -> None:
    """Give each host the ops to patch, or the reason why it is restored."""
    for name, ops in wanted.items():
        if isinstance(ops, str):
            ADAPTERS[name].remove(ops)
        else:
            ADAPTERS[name].install(ops)


def restore(why: str) -> None:
    apply(dict.fromkeys(ADAPTERS, why))


def statuses() -> dict[str, HostStatus]:
    return {name: adapter.status() for name, adapter in ADAPTERS.items()}

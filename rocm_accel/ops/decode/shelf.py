"""The graphs that no call is using. They hold memory that training may need, so few are kept."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from rocm_accel.libraries import graphs

MOST_GRAPHS = 8
#: Together they hold at most this share of a GPU's memory.
MOST_MEMORY = 1 / 32


class _Entry(NamedTuple):
    #: This is quick to work out, and ``details`` is not.
    key: Hashable
    details: Any
    graph: Any
    device: torch.device
    size: int
    #: The entry goes once any of these objects has.
    owners: list[weakref.ref[Any]]


#: The oldest comes first. The collector may remove an entry at any moment, so loops run over a copy.
_entries: dict[object, _Entry] = {}
_lock = threading.Lock()
_captured_bytes = 0


def has(fits: Callable[[Any], bool]) -> bool:
    """Whether any graph's key passes this test."""
    return any(fits(entry.key) for entry in _entries.copy().values())


def take(key: Hashable, details: Any) -> Any:
    """Gives a graph for the caller's use alone, or None."""
    for token, entry in _entries.copy().items():
        if entry.key == key and entry.details == details and _entries.pop(token, None):
            return entry.graph
    return None


def has_room_for(device: torch.device, size: int) -> bool:
    return size <= MOST_MEMORY * graphs.total_memory(device)


def put(
    key: Hashable, details: Any, graph: Any, device: torch.device, size: int, owners: Sequence[Any]
) -> None:
    token = object()
    references = [weakref.ref(owner, lambda _: _entries.pop(token, None)) for owner in owners]
    with _lock:
        _entries[token] = _Entry(key, details, graph, device, size, references)
        here = [(token, entry.size) for token, entry in _entries.copy().items() if entry.device == device]
        while len(here) > MOST_GRAPHS or not has_room_for(device, sum(size for _, size in here)):
            _entries.pop(here.pop(0)[0], None)


def clear() -> None:
    _entries.clear()


def count_capture(device: torch.device, size: int) -> None:
    """torch reuses the temporaries of a freed graph only after it has emptied its cache, which is slow."""
    global _captured_bytes
    _captured_bytes += size
    if not has_room_for(device, _captured_bytes):
        _captured_bytes = 0
        torch.cuda.empty_cache()

"""Buffers for the recurrent and convolution states of a hybrid's cache.

A step overwrites these states, so running it twice advances them twice. A graph therefore works on copies,
which are filled before each run. The host's own tensors change only once a step is accepted.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.system.torch_internals import copy_each

_NAMES = (
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
#: The layers that hold such states. transformers 4.57 has none.
KINDS = tuple(getattr(cache_utils, name) for name in _NAMES if hasattr(cache_utils, name))
#: A layer may hold keys and values too, under these names.
_OF_ATTENTION = frozenset(("keys", "values", "cumulative_length", "_sliding_window_tensor"))
_FLAGS = (type(None), bool, int, str, torch.dtype, torch.device)


def attributes_of(layer: Any) -> dict[str, Any]:
    """Gives the states and their flags, whatever this version calls them."""
    if not isinstance(layer, KINDS):
        return {}
    return {name: value for name, value in vars(layer).items() if name not in _OF_ATTENTION}


def _entries(cache: Any) -> list[Any]:
    values = (value for layer in cache.layers for value in attributes_of(layer).values())
    return [entry for value in values for entry in (value.values() if type(value) is dict else (value,))]


def _tensors(entries: Sequence[Any]) -> list[Tensor]:
    return [entry for entry in entries if type(entry) is Tensor]


def _are_same(entries: Sequence[Any], earlier: Sequence[Any]) -> bool:
    return len(entries) == len(earlier) and all(map(operator.is_, entries, earlier))


def form_of(cache: Any, device: torch.device) -> Hashable:
    """A graph has the flags built in, and the tensors' shapes."""
    form: list[Any] = [type(layer) for layer in cache.layers]
    for entry in _entries(cache):
        if type(entry) is Tensor and entry.device == device:
            form.append((entry.shape, entry.dtype))
        elif type(entry) in _FLAGS:
            form.append(entry)
        else:
            raise NotReplayed("its cache does not hold plain recurrent states on one device")
    return tuple(form)


def copies_of(cache: Any) -> list[Tensor]:
    return [tensor.clone() for tensor in _tensors(_entries(cache))]


class States:
    """The states that one graph reads and writes."""

    def __init__(self, cache: Any) -> None:
        self._buffers = [*map(torch.empty_like, _tensors(_entries(cache)))]
        dtypes = [buffer.dtype for buffer in self._buffers]
        #: torch copies many tensors in one launch only if they have one dtype.
        self._groups = [[n for n, x in enumerate(dtypes) if x == dtype] for dtype in dict.fromkeys(dtypes)]
        self._own = self._grouped(self._buffers)
        #: These belong to the loaded cache.
        self._entries: list[Any] = []
        self._hosts: list[list[Tensor]] = []
        self._sources = self._hosts

    @property
    def size(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def load(self, cache: Any) -> None:
        self._entries = _entries(cache)
        self._sources = self._hosts = self._grouped(_tensors(self._entries))

    def unload(self) -> None:
        self._entries = []
        self._sources = self._hosts = []

    def fill(self) -> None:
        """This comes before each run of the step."""
        _copy(self._own, self._sources)

    def show(self) -> None:
        """Advances the host's states in place, as its own step does."""
        _copy(self._hosts, self._own)

    def are_held_by(self, cache: Any) -> bool:
        """User code may have reset the cache, or replaced a state."""
        return not self._buffers or _are_same(_entries(cache), self._entries)

    def with_hosts(self) -> list[tuple[Tensor, Tensor]]:
        return [*zip(self._buffers, _tensors(self._entries), strict=True)]

    @contextlib.contextmanager
    def filled_from(self, earlier: Sequence[Tensor]) -> Iterator[None]:
        """Meanwhile each run starts from what ``copies_of`` gave."""
        self._sources = self._grouped(earlier)
        try:
            yield
        finally:
            self._sources = self._hosts

    @contextlib.contextmanager
    def lent_to(self, fixed: Any) -> Iterator[None]:
        """Gives the buffers to a cache for one run. Its layers are shallow copies of the host's."""
        buffers = iter(self._buffers)

        def own(entry: Any) -> Any:
            if type(entry) is dict:
                return {key: own(value) for key, value in entry.items()}
            return next(buffers) if type(entry) is Tensor else entry

        for layer in fixed.layers:
            vars(layer).update(own(attributes_of(layer)))
        before = _entries(fixed)
        yield
        if not _are_same(_entries(fixed), before):
            raise NotReplayed("its step replaces a state of its cache, and does not write it in place")

    def _grouped(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        return [[tensors[number] for number in group] for group in self._groups]


def _copy(targets: Sequence[list[Tensor]], sources: Sequence[list[Tensor]]) -> None:
    for target, source in zip(targets, sources, strict=True):
        copy_each(target, source)

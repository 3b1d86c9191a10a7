"""Buffers of fixed size for a model's keys and values.

The loop keeps its own ``DynamicCache``, whose layers hold views of the buffers. So that cache is right after
every step, and the host can take over at any time.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.patching import without_replacements
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.decode import states
from rocm_accel.ops.decode.backends import shortcuts
from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.ops.decode.stages import Stage
from rocm_accel.system.torch_internals import storage_handle, storage_users

Pair = tuple[Tensor, Tensor]
#: This is large enough to show in the logits, and small enough for fp16.
_POISON = 256.0
#: A ``DummyLayer`` holds nothing, and only later versions have it.
_KINDS = {DynamicLayer, DynamicSlidingWindowLayer, getattr(cache_utils, "DummyLayer", None), *states.KINDS}
#: A step may call these methods of the cache and its layers, and a replay skips them.
_METHODS = (
    *("update", "update_conv_state", "update_recurrent_state"),
    *("get_conv_state", "get_recurrent_state", "increase_count"),
)


class LayerForm(NamedTuple):
    window: int | None
    #: The keys and the values each have a batch size, heads, channels and a dtype.
    parts: tuple[tuple[int, int, int, torch.dtype], ...]

    def held(self, length: int) -> int:
        """The host's layer keeps this many of the tokens so far."""
        return length if self.window is None else min(length, self.window - 1)


def check_kind(cache: Any) -> None:
    if type(cache) is not DynamicCache:
        raise NotReplayed(f"its cache is a {type(cache).__name__}, and only a DynamicCache is replayed")
    if cache.offloading:
        raise NotReplayed("its cache is offloaded")
    for kind in {type(layer) for layer in cache.layers} - _KINDS:
        raise NotReplayed(f"its cache has a {kind.__name__}, which is not replayed")
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        raise NotReplayed("its cache records its past, so that it can be cropped")
    for owner, name in product((cache, *cache.layers), _METHODS):
        method = getattr(owner, name, None)
        if method and owner_of(without_replacements(getattr(method, "__func__", method))) != HOST:
            raise NotReplayed(f"its cache's {name} has been replaced")
    if any(isinstance(value, Tensor | dict | tuple) for value in vars(cache).values()):
        raise NotReplayed("it keeps more than keys and values in its cache")


def _has_keys(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and layer.is_initialized


def length_of(cache: Any) -> int | None:
    """A cache that is only recurrent has none, since such layers count their tokens on the GPU, if at all."""
    otherwise = None if any(isinstance(layer, states.KINDS) for layer in cache.layers) else 0
    return next((layer.get_seq_length() for layer in cache.layers if _has_keys(layer)), otherwise)


def forms_of(cache: Any, length: int, device: torch.device) -> tuple[LayerForm | None, ...]:
    """A layer that is only recurrent, or shares another's keys, holds none and has no form."""
    check_kind(cache)
    forms: list[LayerForm | None] = []
    for layer in cache.layers:
        if not _has_keys(layer):
            forms.append(None)
            continue
        pair = layer.keys, layer.values
        if any(type(x) is not Tensor or x.ndim != 4 or x.device != device for x in pair):
            raise NotReplayed("its cache does not hold plain keys and values on one device")
        window = layer.sliding_window if layer.is_sliding else None
        forms.append(form := LayerForm(window, tuple((*x.shape[:2], x.shape[3], x.dtype) for x in pair)))
        if layer.get_seq_length() != length or any(x.shape[2] != form.held(length) for x in pair):
            raise NotReplayed("the layers of its cache hold different tokens")
    return tuple(forms)


def oldest_entries(cache: Any) -> list[Pair | None]:
    """Copies what the host's next step may push out of a sliding window."""
    return [
        (x.keys[:, :, :1].clone(), x.values[:, :, :1].clone()) if _has_keys(x) and x.is_sliding else None
        for x in cache.layers
    ]


class _Layer(NamedTuple):
    form: LayerForm
    #: The buffers begin with the token at this position.
    first: int
    buffers: Pair

    def slots(self, position: int, count: int = 1) -> Pair:
        keys, values = self.buffers
        return keys.narrow(2, position - self.first, count), values.narrow(2, position - self.first, count)


_Shown = tuple[Any, Tensor, Tensor, tuple[int, int]]


def _shown(host: Any) -> _Shown:
    return host, host.keys, host.values, (host.keys.data_ptr(), host.values.data_ptr())


class Buffers:
    """The keys and values of one stage."""

    def __init__(self, forms: Sequence[LayerForm | None], stage: Stage, device: torch.device) -> None:
        self._forms, self._stage, self._device = forms, stage, device
        self._layers: dict[int, _Layer] = {}
        self._firsts = sorted({0, *(stage.first_slot(form.window) for form in forms if form)})
        self._shifts = torch.tensor([1, *(-first for first in self._firsts)], device=device)
        #: This holds the length after the step, and then the step's slot for each of ``_firsts``.
        self._places = torch.empty_like(self._shifts)
        self._shown: list[_Shown] = []
        self._hosts_layers: list[Any] = []
        self._own_users: list[int] = []

    @property
    def size(self) -> int:
        return sum(buffer.nbytes for layer in self._layers.values() for buffer in layer.buffers)

    def load(self, cache: Any, length: int) -> None:
        """Moves the cache's contents in, a layer at a time, so that they never exist twice."""
        self._shown, self._hosts_layers = [], [*cache.layers]
        for number, (host, form) in enumerate(zip(cache.layers, self._forms, strict=True)):
            if form is None:
                continue
            layer = self._layers[number] = self._layers.get(number) or self._allocate(form)
            views = layer.slots(length - (held := form.held(length)), held)
            for buffer, view, content in zip(layer.buffers, views, (host.keys, host.values), strict=True):
                # A hidden slot has a weight of zero, which would not hide an earlier call's NaN.
                buffer.zero_()
                view.copy_(content)
            host.keys, host.values = views
            self._shown.append(_shown(host))

    def _allocate(self, form: LayerForm) -> _Layer:
        first = self._stage.first_slot(form.window)
        keys, values = (
            torch.empty(batch, heads, self._stage.end - first, channels, dtype=dtype, device=self._device)
            for batch, heads, channels, dtype in form.parts
        )
        return _Layer(form, first, (keys, values))

    def restore(self, oldest: Sequence[Pair | None], position: int) -> None:
        """Puts back what ``oldest_entries`` gave before the step at this position."""
        for number, layer in self._layers.items():
            if (pair := oldest[number]) is not None:
                _copy(layer.slots(position - layer.form.held(position)), pair)

    def move_to(self, position: int) -> None:
        torch.add(self._shifts, position, out=self._places)

    def show(self, length: int) -> None:
        """Makes the host's cache hold this many tokens."""
        shown = []
        for (host, *_), layer in zip(self._shown, self._layers.values(), strict=True):
            held = layer.form.held(length)
            host.keys, host.values = layer.slots(length - held, held)
            if layer.form.window is not None:
                host.cumulative_length = length
            shown.append(_shown(host))
        self._shown = shown

    def is_shown_by(self, cache: Any) -> bool:
        """User code may have cropped the cache, or replaced a part of it."""
        return cache.layers == self._hosts_layers and all(
            host.keys is keys and host.values is values and (keys.data_ptr(), values.data_ptr()) == addresses
            for host, keys, values, addresses in self._shown
        )

    def unload(self, keep: bool) -> bool:
        """Gives the host's cache memory of its own again, and says whether another call may get the buffers.

        Without ``keep``, each is freed in turn.
        """
        owned = {x.untyped_storage().data_ptr() for layer in self._layers.values() for x in layer.buffers}
        hosts, self._hosts_layers, self._shown = self._hosts_layers, [], []
        self._layers = self._layers if keep else {}
        for host, name in product(hosts, ("keys", "values")):
            if (
                type(getattr(host, name, None)) is Tensor
                and getattr(host, name).untyped_storage().data_ptr() in owned
            ):
                setattr(host, name, getattr(host, name).clone(memory_format=torch.contiguous_format))
        return keep and self._users() == self._own_users

    def count_own_users(self) -> None:
        """No user code has seen the buffers yet. Any further user at the end is a view that it has kept."""
        self._own_users = [count - 1 for count in self._users()]

    def _users(self) -> list[int]:
        buffers = (x for layer in self._layers.values() for x in layer.buffers)
        return [storage_users(storage_handle(x.untyped_storage())) for x in buffers]

    def for_model(self, cache: Any) -> Cache:
        """Gives a cache for one run of the step, whose length is on the device."""
        fixed = copy.copy(cache)
        fixed.layers = []
        for number, host in enumerate(cache.layers):
            if layer := self._layers.get(number):
                slot = self._places.narrow(0, 1 + self._firsts.index(layer.first), 1)
                kind = _FIXED_KINDS.get(type(host), _FixedLayer)
                fixed.layers.append(kind(host, layer, slot, self._places[1], self._places[0]))
            else:
                fixed.layers.append(keyless := copy.copy(host))
                if not keyless.is_compileable:
                    keyless.is_compileable = True
        return fixed

    def first_position_to_hide(self, position: int) -> int:
        """Gives a position from here on at which each window that ends in this stage hides a slot."""
        windows = (layer.form.window or 0 for layer in self._layers.values())
        return max([position, *filter(self._stage.serves, windows)])

    def keeping(self, position: int) -> contextlib.AbstractContextManager[None]:
        """Undoes what steps at this position write."""
        return _undoing([view for layer in self._layers.values() for view in layer.slots(position)])

    @contextlib.contextmanager
    def poisoned(self, position: int) -> Iterator[None]:
        """Meanwhile the values on both sides of what a step at this position may see are huge."""
        views = []
        for layer in self._layers.values():
            hidden = position + 1, position - (layer.form.window or position + 1)
            views += [layer.slots(place)[1] for place in hidden if place >= layer.first]
        with _undoing(views):
            for view in views:
                view.fill_(_POISON)
            yield


@contextlib.contextmanager
def _undoing(views: Sequence[Tensor]) -> Iterator[None]:
    before = [view.clone() for view in views]
    try:
        yield
    finally:
        _copy(views, before)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class _FixedLayer(DynamicLayer):  # type: ignore[misc]
    #: With this the host builds a mask without looking at any value.
    is_compileable = True

    def __init__(self, host: Any, layer: _Layer, slot: Tensor, length: Tensor, next_length: Tensor) -> None:
        DynamicLayer.__init__(self)
        self.__dict__.update(states.attributes_of(host))
        self.keys, self.values = layer.buffers
        self.is_initialized, self.is_sliding = True, layer.form.window is not None
        self.sliding_window = layer.form.window
        self._first = layer.first
        #: A tensor among the layer's own attributes would be taken for a recurrent state.
        self._step = SimpleNamespace(slot=slot, length=length, next_length=next_length)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._step.length is self._step.next_length:
            raise NotReplayed("its step writes twice to one layer of its cache")
        self._step.length = self._step.next_length
        new = key_states.to(self.keys.dtype), value_states.to(self.values.dtype)
        shortcuts.append((self.keys, self.values), new, self._step.slot)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._step.length

    def get_mask_sizes(self, *queries: Any, **named: Any) -> tuple[int, int]:
        return self.keys.shape[2], self._first


#: A layer that has a recurrent state beside its keys keeps the host's methods for that state.
_FIXED_KINDS = {
    kind: type(f"Fixed{kind.__name__}", (_FixedLayer, kind), {})
    for kind in states.KINDS
    if issubclass(kind, DynamicLayer)
}

"""The two ways to run a mask: cut into launches that any kernel takes, or uncut, for ours."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod

from torch import Tensor

from rocm_accel.ops.attention.call import Uncut, Window
from rocm_accel.ops.attention.pieces import Span
from rocm_accel.ops.attention.schedules import Launch, Schedule, dense_schedule


class Masking(ABC):
    """What a call hides from its queries."""

    @abstractmethod
    def uncut(self) -> Schedule | None:
        """Gives the call as one launch, unless cutting gives that too, with no wait for the device."""

    @abstractmethod
    def cut(self) -> Schedule | str:
        """Gives the launches, or says why there are none. It may wait for the device."""

    def ranges(self) -> Tensor | None:
        """Gives the table that goes with the uncut launch, if its window does not say all."""
        return None


class GivenMasking(Masking):
    def __init__(self, uncut: Schedule | None, cut: Schedule | str, ranges: Tensor | None = None) -> None:
        self._uncut, self._cut, self._ranges = uncut, cut, ranges

    def uncut(self) -> Schedule | None:
        return self._uncut

    def cut(self) -> Schedule | str:
        return self._cut

    def ranges(self) -> Tensor | None:
        return self._ranges


@functools.lru_cache(maxsize=16)
def dense_masking(queries: int, keys: int, position: int, window: Window) -> Masking:
    """All rows look the same. The first query stands at ``position`` among the keys."""
    cut = dense_schedule(Span(range(queries), range(keys), position), window)
    if cut.is_one_launch(queries) or not cut.launches:
        return GivenMasking(None, cut)
    shift, (left, right) = keys - queries - position, window
    shifted = Window(None if left is None else left + shift, None if right is None else right - shift)
    return GivenMasking(uncut_schedule(queries, keys, shifted, Uncut(has_ranges=False)), cut)


@functools.lru_cache(maxsize=16)
def uncut_schedule(queries: int, keys: int, window: Window, uncut: Uncut) -> Schedule:
    return Schedule((Launch(range(queries), range(keys), window, None, uncut),), packed=uncut.sequences > 0)

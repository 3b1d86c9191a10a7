"""The steps in which a cache grows. A graph has fixed shapes, so each stage has a graph of its own."""

from __future__ import annotations

from typing import NamedTuple

#: Short stages waste less memory, and long ones less time on capturing. Many rows get shorter ones.
_SHORTEST, _USUAL, _LONGEST = 64, 256, 1024
_USUAL_ROWS = 16
#: Stages overlap by this much, so that no graph is captured for its last few slots.
_OVERLAP = 16


class Stage(NamedTuple):
    #: The first position that a step may write.
    start: int
    #: The cache's slots end here.
    end: int

    def serves(self, position: int) -> bool:
        """The last slot stays empty, so that a check can always put something after the newest token."""
        return self.start <= position < self.end - 1

    def first_slot(self, window: int | None) -> int:
        """A layer with a sliding window keeps only what the stage's first step still sees."""
        return 0 if window is None else max(self.start - window + 1, 0)


def stage_of(position: int, rows: int) -> Stage:
    reach = position + _OVERLAP
    shortest = _USUAL if rows <= _USUAL_ROWS else _SHORTEST
    length = min(max(2 ** reach.bit_length() // 4, shortest), _LONGEST)
    start = reach - reach % length
    return Stage(max(start - _OVERLAP, 0), start + length)

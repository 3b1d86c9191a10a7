"""The kernel launches that make up one attention call. A schedule is made once and serves every layer.

The work on the CPU is done in NumPy: torch would wake its thread pool, which takes milliseconds while
data loaders keep the cores busy.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rocm_accel.ops.attention.call import Segments, Uncut, Window
from rocm_accel.ops.attention.pieces import Piece, Span, aligned_span, cut
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.ops.attention.tokens import Tokens
from rocm_accel.system import devices


class Launch(NamedTuple):
    queries: Tokens
    keys: Tokens
    window: Window
    segments: Segments | None = None
    uncut: Uncut | None = None


class Schedule(NamedTuple):
    launches: tuple[Launch, ...]
    #: Token numbers run through the whole batch, not along one row.
    packed: bool

    def is_one_launch(self, queries: int) -> bool:
        """Whether one launch serves all of this many queries, and no token has to be copied for it."""
        if len(self.launches) != 1 or isinstance((launch := self.launches[0]).queries, torch.Tensor):
            return False
        return launch.queries == range(queries) and isinstance(launch.keys, range) and launch.keys.step == 1


def cached(build: Callable[..., Any], device: torch.device, *arguments: Hashable) -> Any:
    """Gives ``build(*arguments, device)``. All layers ask for the same few schedules, in both passes."""
    # Its tensors are uploaded on one stream without waiting, and autograd cannot save inference mode's.
    conditions = devices.current_stream(device), torch.is_inference_mode_enabled()
    return _build(build, device, conditions, *arguments)


@functools.lru_cache(maxsize=16)
@unseen
def _build(
    build: Callable[..., Any], device: torch.device, conditions: Hashable, *arguments: Hashable
) -> Any:
    return build(*arguments, device)


# It holds no tensor, so no stream or mode matters.
@functools.lru_cache(maxsize=16)
def dense_schedule(span: Span, window: Window) -> Schedule:
    """Serves a batch whose rows all look the same."""
    return Schedule(
        tuple(Launch(p.queries, p.keys, _tightest(p.window, [p])) for p in cut(span, window)), False
    )


def packed_schedule(spans: Iterable[Span], window: Window, device: torch.device) -> Schedule:
    """Serves sequences of different lengths."""
    groups: dict[Window, list[Piece]] = defaultdict(list)
    for span in spans:
        for piece in cut(span, window):
            groups[piece.window].append(piece)
    merged: dict[Window, list[Piece]] = defaultdict(list)
    for nominal, pieces in groups.items():
        merged[_tightest(nominal, pieces)] += pieces

    launches = []
    for shared, pieces in merged.items():
        query_ranges, key_ranges, _ = zip(*pieces, strict=True)
        segments = Segments.of([len(r) for r in query_ranges], [len(r) for r in key_ranges], device)
        launches.append(Launch(_joined(query_ranges, device), _joined(key_ranges, device), shared, segments))
    return Schedule(tuple(launches), True)


def sequences_schedule(
    queries: Sequence[range], keys: Sequence[range], window: Window, top_left: bool, device: torch.device
) -> Schedule:
    """Serves sequences that hold these tokens."""
    spans = (aligned_span(*sequence, top_left) for sequence in zip(queries, keys, strict=True))
    return packed_schedule(spans, window, device)


def padded_schedule(
    keep: NDArray[np.bool_], queries: int, position: int, window: Window, device: torch.device
) -> Schedule | None:
    """Serves a batch with a [batch, keys] mask of real keys, unless a row has padding between two of them.

    Queries at padded positions are served too, because some models use their outputs.
    """
    keys = keep.shape[1]
    if (np.diff(keep, prepend=False, append=False).sum(1) > 2).any():
        return None
    runs = [
        range(start, start + n)
        for start, n in zip(keep.argmax(1).tolist(), keep.sum(1).tolist(), strict=True)
    ]
    if len(set(runs)) == 1:
        return dense_schedule(Span(range(queries), runs[0], position - runs[0].start), window)
    spans = (
        Span(
            range(row * queries, (row + 1) * queries),
            range(row * keys + run.start, row * keys + run.stop),
            position - run.start,
        )
        for row, run in enumerate(runs)
    )
    return packed_schedule(spans, window, device)


def _tightest(window: Window, pieces: Sequence[Piece]) -> Window:
    """Drops the bounds that hide no key, so that simpler kernels qualify."""
    left, right = window
    if left is not None and all(left >= len(piece.keys) - 1 for piece in pieces):
        left = None
    if right is not None and all(right >= len(piece.queries) - 1 for piece in pieces):
        right = None
    return Window(left, right)


def _joined(ranges: Sequence[range], device: torch.device) -> Tokens:
    if all(r.step == 1 for r in ranges) and all(a.stop == b.start for a, b in pairwise(ranges)):
        return range(ranges[0].start, ranges[-1].stop)
    tokens = np.concatenate([np.arange(r.start, r.stop, r.step, dtype=np.int64) for r in ranges])
    return torch.from_numpy(tokens).to(device, non_blocking=True)

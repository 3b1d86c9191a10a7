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

from rocm_accel.ops.attention.call import Segments, Window
from rocm_accel.ops.attention.pieces import Piece, Span, aligned_span, cut
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.ops.attention.tokens import Tokens
from rocm_accel.system import devices

#: Each run of kept keys gets its own copy of the keys before it. Past this, a dense mask is cheaper.
_MAX_KEY_COPIES = 4


class Launch(NamedTuple):
    queries: Tokens
    keys: Tokens
    window: Window
    segments: Segments | None = None


class Schedule(NamedTuple):
    launches: tuple[Launch, ...]
    #: Token numbers run through the whole batch, not along one row.
    packed: bool
    #: A key may be given to any number of sequences, as where padding has holes.
    repeats_keys: bool = False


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


def packed_schedule(
    spans: Iterable[Span], window: Window, device: torch.device, keys: NDArray[np.intp] | None = None
) -> Schedule:
    """Serves sequences of different lengths. ``keys`` maps the spans' key numbers to tokens."""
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
        launches.append(
            Launch(_joined(query_ranges, device), _joined(key_ranges, device, keys), shared, segments)
        )
    return Schedule(tuple(launches), True)


def sequences_schedule(
    queries: Sequence[range], keys: Sequence[range], window: Window, top_left: bool, device: torch.device
) -> Schedule:
    """Serves sequences that hold these tokens."""
    spans = (aligned_span(*sequence, top_left) for sequence in zip(queries, keys, strict=True))
    return packed_schedule(spans, window, device)


def chunks_schedule(
    documents: NDArray[Any],
    keep: NDArray[Any] | None,
    queries: int,
    position: int,
    window: Window,
    device: torch.device,
) -> Schedule | str:
    """Serves [batch, keys] document numbers that come with padding or a cache, as in chunked attention."""
    batch, keys = documents.shape
    spans = []
    for row in range(batch):
        row_queries = range(row * queries, (row + 1) * queries)
        row_keys = range(row * keys, (row + 1) * keys)
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(documents[row])) + 1).tolist(), keys]):
            kept = np.arange(start, stop) if keep is None else start + np.flatnonzero(keep[row, start:stop])
            if not len(kept):
                continue
            first_key, end_key = int(kept[0]), int(kept[-1]) + 1
            if end_key - first_key != len(kept):
                return "a chunk or document has padding between its tokens"
            served = row_queries[max(start - position, 0) : max(stop - position, 0)]
            spans.append(Span(served, row_keys[first_key:end_key], max(start, position) - first_key))
    return packed_schedule(spans, window, device)


def padded_schedule(
    keep: NDArray[np.bool_], queries: int, position: int, window: Window, device: torch.device
) -> Schedule | str:
    """Serves a batch with a [batch, keys] mask of real keys, or says why it cannot.

    Queries at padded positions are served too, because some models use their outputs.
    """
    batch, keys = keep.shape
    edges = np.argwhere(np.diff(keep, prepend=False, append=False)).tolist()
    runs: list[list[range]] = [[] for _ in range(batch)]
    for (number, start), (_, stop) in zip(edges[0::2], edges[1::2], strict=True):
        runs[number].append(range(start, stop))
    if len(runs[0]) == 1 and all(row == runs[0] for row in runs):
        return dense_schedule(Span(range(queries), runs[0][0], position - runs[0][0].start), window)

    has_holes = any(len(row) > 1 for row in runs)
    if has_holes and (window.left is not None or window.right):
        return "a window meets padding with holes, which would change its distances"
    spans = []
    kept = 0
    for number, row in enumerate(runs):
        row_queries, first_key = range(number * queries, (number + 1) * queries), kept
        for index, run in enumerate(row):
            is_last = index == len(row) - 1
            kept += len(run)
            if window.right is None and not is_last:
                continue
            # A run serves the queries from its start up to the next run's.
            start = max(run.start - position, 0) if index and window.right is not None else 0
            served = row_queries[start : None if is_last else max(row[index + 1].start - position, 0)]
            if served:
                spans.append(
                    Span(served, range(first_key, kept), position + start - run.stop + kept - first_key)
                )
    if sum(len(span.keys) for span in spans) > _MAX_KEY_COPIES * batch * keys:
        return "the padding has too many holes"
    return packed_schedule(spans, window, device, np.flatnonzero(keep))._replace(repeats_keys=has_holes)


def _tightest(window: Window, pieces: Sequence[Piece]) -> Window:
    """Drops the bounds that hide no key, so that simpler kernels qualify."""
    left, right = window
    if left is not None and all(left >= len(piece.keys) - 1 for piece in pieces):
        left = None
    if right is not None and all(right >= len(piece.queries) - 1 for piece in pieces):
        right = None
    return Window(left, right)


def _joined(ranges: Sequence[range], device: torch.device, mapping: NDArray[np.intp] | None = None) -> Tokens:
    if (
        mapping is None
        and all(r.step == 1 for r in ranges)
        and all(a.stop == b.start for a, b in pairwise(ranges))
    ):
        return range(ranges[0].start, ranges[-1].stop)
    tokens = np.concatenate([np.arange(r.start, r.stop, r.step, dtype=np.int64) for r in ranges])
    return torch.from_numpy(tokens if mapping is None else mapping[tokens]).to(device, non_blocking=True)

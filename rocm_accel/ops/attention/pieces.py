"""Cutting one sequence's attention into pieces that every kernel agrees on.

Kernels differ, or break, where a query sees no key, where a mask is anchored top-left, and where a
masked call has more queries than keys. No piece is like that.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rocm_accel.ops.attention.call import CAUSAL, FULL, Window


class Span(NamedTuple):
    """Token numbers of one sequence. Its first query stands at ``position``, counted from its first key."""

    queries: range
    keys: range
    position: int


def aligned_span(queries: range, keys: range, top_left: bool) -> Span:
    """Lines up the first query with the first key, or else the last query with the last key."""
    return Span(queries, keys, 0 if top_left else len(keys) - len(queries))


class Piece(NamedTuple):
    """Token numbers, with the last query lined up with the last key. Both ranges may run backwards."""

    queries: range
    keys: range
    window: Window


def cut(span: Span, window: Window) -> Iterator[Piece]:
    """Yields pieces that hold each query at most once. The queries left out see no key."""
    queries, keys, position = span
    if not queries or not keys:
        return
    if window == FULL:
        yield Piece(queries, keys, FULL)
        return
    first, end = (min(max(edge - position, 0), len(queries)) for edge in (0, len(keys)))
    if first < end:
        yield _among_the_keys(queries[first:end], keys, position + first, window)
    if first:
        yield from _before_the_keys(queries[:first], keys, position, window.right)
    if end < len(queries):
        # Read backwards, queries after the keys (right padding, for one) stand before them.
        yield from _before_the_keys(
            queries[end:][::-1], keys[::-1], len(keys) - position - len(queries), window.left
        )


def _among_the_keys(queries: range, keys: range, position: int, window: Window) -> Piece:
    left, right = window
    end = position + len(queries)
    start = 0 if left is None else max(position - left, 0)
    stop = len(keys) if right is None else min(end + right, len(keys))
    # Keys past the last query move the anchor by as many places.
    shift = stop - end
    shifted = Window(None if left is None else left + shift, None if right is None else right - shift)
    return Piece(queries, keys[start:stop], shifted)


def _before_the_keys(queries: range, keys: range, position: int, reach: int | None) -> Iterator[Piece]:
    """Each of these queries sees the keys from the first up to ``reach`` places ahead of it."""
    sees_some = sees_all = 0
    if reach is not None:
        sees_some, sees_all = (max(key - reach - position, 0) for key in (0, len(keys) - 1))
        if rising := queries[sees_some:sees_all]:
            last_key = position + sees_some + len(rising) - 1 + reach
            yield Piece(rising, keys[: last_key + 1], CAUSAL)
    if rest := queries[sees_all:]:
        yield Piece(rest, keys, FULL)

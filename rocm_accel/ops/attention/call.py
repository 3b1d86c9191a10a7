"""An attention kernel call, described without reference to any host or kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor

#: This exceeds any length, yet is safe to add to a position. Callers write "no limit" as ``sys.maxsize``.
_FARTHEST = 2**62


class Window(NamedTuple):
    """How many keys a query sees before and after its own position. None is unbounded."""

    left: int | None = None
    right: int | None = None

    def visible(self, positions: Tensor, keys: int) -> Tensor:
        """Gives [queries, keys] booleans, for queries at these positions among the keys."""
        key_positions = torch.arange(keys, device=positions.device)
        seen = torch.ones((), dtype=torch.bool, device=positions.device).expand(positions.shape[0], keys)
        if self.left is not None:
            seen = seen & (key_positions >= positions[:, None] - min(self.left, _FARTHEST))
        if self.right is not None:
            seen = seen & (key_positions <= positions[:, None] + min(self.right, _FARTHEST))
        return seen

    def bounds(self, positions: Tensor, keys: int) -> tuple[Tensor, Tensor]:
        """Gives the first key and the end of the keys that a query at each of these positions sees."""
        left, right = (_FARTHEST if bound is None else min(bound, _FARTHEST) for bound in self)
        return (positions - left).clamp(0, keys), (positions + (right + 1)).clamp(0, keys)


FULL = Window()
CAUSAL = Window(None, 0)


class Segments(NamedTuple):
    """The lengths of packed sequences, on the CPU and as int32 bounds on the device."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    cu_queries: Tensor
    cu_keys: Tensor
    max_queries: int
    max_keys: int

    @classmethod
    def of(cls, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> Segments:
        def bounds(lengths: Sequence[int]) -> Tensor:
            on_cpu = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
            return on_cpu.to(device, non_blocking=True)

        cu_queries = bounds(query_lengths)
        cu_keys = cu_queries if query_lengths == key_lengths else bounds(key_lengths)
        return cls(query_lengths, key_lengths, cu_queries, cu_keys, max(query_lengths), max(key_lengths))

    def ranges(self) -> Iterator[tuple[range, range]]:
        query_start = key_start = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            yield range(query_start, query_start + queries), range(key_start, key_start + keys)
            query_start += queries
            key_start += keys


class Uncut(NamedTuple):
    """Marks a launch that is a host's whole call, with any window and with queries that may see no key."""

    #: The call's table of ranges then holds the mask, and its window only names the kind of call.
    has_ranges: bool = True
    #: This many sequences lie along one axis of tokens. With none, the tensors have a batch axis.
    sequences: int = 0
    #: All weights of a query are equal, and yet its scores take their gradients.
    is_flat: bool = False


class Pattern(NamedTuple):
    """The shape of a call's mask, without its sizes."""

    packed: bool
    #: "window" is causal with a left bound; "band" is any other bound.
    mask: Literal["full", "causal", "window", "band"]
    #: It is "square" if each sequence has as many queries as keys, and "single" if each has one query.
    lengths: Literal["square", "single", "unequal"]

    @classmethod
    def of(cls, window: Window, single: bool, square: bool, packed: bool) -> Pattern:
        return cls(
            packed,
            "full"
            if window == FULL
            else "causal"
            if window == CAUSAL
            else "band"
            if window.right != 0
            else "window",
            "single" if single else "square" if square else "unequal",
        )


class AttentionKind(NamedTuple):
    """What decides the route of a call: everything but its lengths and strides."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    #: There are fewer key heads than query heads.
    grouped: bool
    pattern: Pattern
    bias: bool
    dropout: bool
    determinism: Literal["off", "warn", "on"]
    softcap: bool = False
    uncut: bool = False

    @property
    def widest_head(self) -> int:
        return max(self.head_dim, self.value_dim)


class AttentionCall(NamedTuple):
    """One kernel launch, in the only form that back ends have to know.

    The last query of a sequence lines up with its last key. No sequence is empty. Under a window
    other than ``FULL``, none has more queries than keys, and every key is seen by some query.
    Only a back end that ``takes_uncut`` gets a call with ``uncut``, which is free of those rules.
    """

    #: [batch, length, heads, channels], or [tokens, heads, channels] with ``segments``.
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: Window = FULL
    segments: Segments | None = None
    #: [batch, heads, queries, keys] in the query's dtype, added after scaling. Packed calls have none.
    bias: Tensor | None = None
    dropout: float = 0.0
    #: If not zero, a score ``s`` becomes ``softcap * tanh(s / softcap)`` before the bias is added.
    softcap: float = 0.0
    uncut: Uncut | None = None
    ranges: Tensor | None = None
    #: Only a back end that ``takes_sinks`` gets them.
    sinks: Tensor | None = None

    def sequences(self) -> int:
        """Counts those along the axis of tokens."""
        if self.segments is not None:
            return len(self.segments.query_lengths)
        return max(self.uncut.sequences, 1) if self.uncut else 1

    def kind(self) -> AttentionKind:
        query, segments, uncut = self.query, self.segments, self.uncut
        if segments is None:
            single, square = query.shape[-3] == self.sequences(), query.shape[-3] == self.key.shape[-3]
        else:
            single, square = segments.max_queries == 1, segments.cu_queries is segments.cu_keys
        packed = segments is not None or (uncut is not None and uncut.has_ranges)
        return AttentionKind(
            query.device,
            query.dtype,
            query.shape[-1],
            self.value.shape[-1],
            query.shape[-2] != self.key.shape[-2],
            Pattern.of(self.window, single, square, packed),
            self.bias is not None,
            self.dropout > 0,
            determinism(),
            self.softcap > 0,
            uncut is not None,
        )

    def size(self) -> int:
        return self.query.shape[:-2].numel() * self.key.shape[-3]


def determinism() -> Literal["off", "warn", "on"]:
    if not torch.are_deterministic_algorithms_enabled():
        return "off"
    return "warn" if torch.is_deterministic_algorithms_warn_only_enabled() else "on"


class AttentionResult(NamedTuple):
    out: Tensor
    #: Natural log-sum-exp of the scores: [batch, heads, queries], or [heads, tokens] when packed.
    lse: Tensor
    #: Whatever else the back end's backward needs, such as its random state.
    state: tuple[Tensor, ...] = ()


class AttentionGradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    #: Each output's product with its gradient, laid out like the log-sum-exp, if the kernel has kept it.
    alignment: Tensor | None = None

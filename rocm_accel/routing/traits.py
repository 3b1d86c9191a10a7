"""A kind of call in words. Tuning plans and bars store these, so a word never changes its meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rocm_accel.ops.attention.call import AttentionKind
    from rocm_accel.ops.rope.call import RopeKind

Traits = frozenset[str]

_DTYPES = ("bfloat16", "float16", "float32", "float64")
#: Kernels are built for a few head sizes, and serve the others by padding.
_HEADS = {64: "heads to 64", 128: "heads to 128", 256: "heads to 256"}
_WIDE_HEADS = "heads over 256"
_ROPE: dict[str, Callable[[RopeKind], object]] = {
    "two tensors": lambda kind: len(kind.heads) > 1,
    "angles": lambda kind: kind.angles,
    "tables by row": lambda kind: kind.per_row,
    "packed": lambda kind: kind.packed,
    "offsets": lambda kind: kind.offsets,
    "interleaved": lambda kind: kind.form.interleaved,
    "partial": lambda kind: kind.form.width < kind.head_dim,
    "context parallel": lambda kind: kind.form.cp_size > 1,
    "image": lambda kind: kind.form.image_width,
}
_ATTENTION: dict[str, Callable[[AttentionKind], object]] = {
    "grouped": lambda kind: kind.grouped,
    "packed": lambda kind: kind.pattern.packed,
    "bias": lambda kind: kind.bias,
    "dropout": lambda kind: kind.dropout,
}
#: What the host would run. The same call can be worth taking from one, and not from another.
HOST_UNFUSED, HOST_MASKED, HOST_FUSED = "host unfused", "host masked", "host fused"
WORDS = {
    "rope": (*_DTYPES, *_HEADS.values(), _WIDE_HEADS, "bshd", "sbhd", "bhsd", "thd", *_ROPE),
    "attention": (
        *(*_DTYPES, *_HEADS.values(), _WIDE_HEADS),
        *("full", "causal", "window", "band", "square", "single", "unequal", *_ATTENTION),
        *(HOST_UNFUSED, HOST_MASKED, HOST_FUSED),
    ),
}


def of(op: str, kind: Any) -> Traits:
    head_dim = kind.head_dim if op == "rope" else max(kind.head_dim, kind.value_dim)
    heads = next((word for most, word in _HEADS.items() if head_dim <= most), _WIDE_HEADS)
    shape = (kind.form.layout,) if op == "rope" else (kind.pattern.mask, kind.pattern.lengths)
    options = [word for word, holds in (_ROPE if op == "rope" else _ATTENTION).items() if holds(kind)]
    return frozenset((str(kind.dtype).removeprefix("torch."), heads, *shape, *options))


def as_text(op: str, traits: Traits) -> str:
    return ", ".join(word for word in WORDS[op] if word in traits)

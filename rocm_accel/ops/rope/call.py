"""A RoPE call, described without reference to any host or kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: The axes that hold batch, sequence and heads. Channels come last; "thd" has no batch axis.
LAYOUT_AXES: dict[str, tuple[int | None, int, int]] = {
    "bshd": (0, 1, 2),
    "sbhd": (1, 0, 2),
    "bhsd": (0, 2, 1),
    "thd": (None, 0, 1),
}
_IN_ORDER = ((0, 1, 2), (0, 1, 2, 3))


class RopeForm(NamedTuple):
    """Which rotation is meant.

    Each pair of channels ``(a, b)`` becomes ``(a * cos_a - b * sin_a, b * cos_b + a * sin_b)``.
    """

    layout: str
    #: How many channels are rotated. The rest are copied.
    width: int
    #: Pairs are neighbours (2i, 2i + 1), and not halves (i, i + width / 2), in the input and the output.
    interleaved: bool = False
    interleaved_out: bool = False
    #: The tables' first width / 2 columns serve both members of a pair. Otherwise each channel has its own.
    per_pair: bool = False
    #: The last channels are rotated, not the first.
    trailing: bool = False
    #: The sines are negated.
    reverse: bool = False
    #: The transposed map carries gradients back. It is not the inverse where sin_a and sin_b differ.
    transposed: bool = False
    cp_size: int = 1
    cp_rank: int = 0
    #: Where set, the tokens of a "bshd" sequence are an image this wide. Each head's first half is rotated
    #: by row and its second by column, so ``width`` is half a head. The tables list rows, then columns.
    image_width: int = 0
    #: It multiplies the cosines and sines, as in YaRN. Channels that are only copied keep their size.
    scale: float = 1.0

    def tables_interleaved(self) -> bool:
        """A column for each channel follows the order of the forward's output."""
        return self.interleaved if self.transposed else self.interleaved_out

    def of_its_kind(self) -> RopeForm:
        """One image width and one scale stand for all, since no kernel depends on their values."""
        form = self._replace(image_width=2) if self.image_width else self
        return form if self.scale == 1 else form._replace(scale=1.25)

    def transpose(self) -> RopeForm:
        return self._replace(
            interleaved=self.interleaved_out, interleaved_out=self.interleaved, transposed=not self.transposed
        )


class RopeKind(NamedTuple):
    """What decides the route of a call: everything but its lengths and strides."""

    device: torch.device
    dtype: torch.dtype
    out_dtype: torch.dtype
    table_dtype: torch.dtype
    form: RopeForm
    heads: tuple[int, ...]
    head_dim: int
    angles: bool
    per_row: bool
    packed: bool
    offsets: bool

    @property
    def widest_head(self) -> int:
        return self.head_dim


class RopeCall(NamedTuple):
    first: Tensor
    #: It differs from the first at most in its number of heads. The result is a tuple of one or both.
    second: Tensor | None
    #: [positions, columns] or [1 or batch, positions, columns]. It holds angles where ``sin`` is None.
    cos: Tensor
    sin: Tensor | None
    #: With "thd", these are the contiguous bounds of the sequences before any context-parallel split.
    cu_seqlens: Tensor | None
    #: Each sequence's first position, contiguous.
    offsets: Tensor | None
    form: RopeForm
    out_dtype: torch.dtype
    #: The results' axes from outermost to innermost in memory. With None, each follows its input.
    out_order: tuple[int, ...] | None = None
    #: The gradients' axes, in the same way.
    grad_order: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls,
        tensors: Sequence[Tensor],
        cos: Tensor,
        sin: Tensor | None,
        form: RopeForm,
        out_dtype: torch.dtype,
        out_order: tuple[int, ...] | None = None,
        cu_seqlens: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> RopeCall:
        second = tensors[1] if len(tensors) > 1 else None
        return cls(tensors[0], second, cos, sin, cu_seqlens, offsets, form, out_dtype, out_order)

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.first,) if self.second is None else (self.first, self.second)

    def rotating(self, first: Tensor, second: Tensor | None = None) -> RopeCall:
        return RopeCall(first, second, *self[2:])

    def kind(self) -> RopeKind:
        first, cos = self.first, self.cos
        head_axis = LAYOUT_AXES[self.form.layout][2]
        return RopeKind(
            first.device,
            first.dtype,
            self.out_dtype,
            cos.dtype,
            self.form.of_its_kind(),
            tuple([tensor.shape[head_axis] for tensor in self.tensors()]),
            first.shape[-1],
            self.sin is None,
            cos.ndim == 3 and cos.shape[0] > 1,
            self.cu_seqlens is not None,
            self.offsets is not None,
        )

    def size(self) -> int:
        return self.first.numel()

    def image_halves(self) -> list[tuple[slice, RopeCall]]:
        """Cuts a call with ``image_width`` into two ordinary ones, each with the channels that it covers."""
        width, length = self.form.image_width, self.first.shape[1]
        token = torch.arange(length, device=self.cos.device)
        halves = []
        for half, rows in enumerate((token // width, length // width + token % width)):
            channels = slice(half * self.form.width, (half + 1) * self.form.width)
            plain = self.rotating(*[x[..., channels] for x in self.tensors()])._replace(
                cos=self.cos[..., rows, :],
                sin=None if self.sin is None else self.sin[..., rows, :],
                form=self.form._replace(image_width=0),
            )
            halves.append((channels, plain))
        return halves

    def allocator(self) -> Callable[[Tensor], Tensor]:
        """Gives the function that makes an empty result for an input."""
        return functools.partial(_new_result, self.out_dtype, self.out_order)


def _new_result(dtype: torch.dtype, order: tuple[int, ...] | None, like: Tensor) -> Tensor:
    if order is None:
        return torch.empty_like(like, dtype=dtype)
    if order in _IN_ORDER:
        return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    return torch.empty_permuted(like.shape, order, dtype=dtype, device=like.device)


def shape_in_layout(layout: str, batch: int, length: int, heads: int, head_dim: int) -> tuple[int, ...]:
    sizes = {"b": batch, "s": length, "t": length, "h": heads, "d": head_dim}
    return tuple(sizes[axis] for axis in layout)

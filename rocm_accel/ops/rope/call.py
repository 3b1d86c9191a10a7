"""A RoPE call, described without reference to any host or kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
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
    #: The transposed map, which carries gradients back. Not the inverse where sin_a and sin_b differ.
    transposed: bool = False
    cp_size: int = 1
    cp_rank: int = 0
    #: Where set, the tokens of a "bshd" sequence are an image this wide. Each head's first half is rotated
    #: by row and its second by column, so ``width`` is half a head. The tables list rows, then columns.
    image_width: int = 0

    def tables_interleaved(self) -> bool:
        """A column for each channel follows the order of the forward's output."""
        return self.interleaved if self.transposed else self.interleaved_out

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
    #: One or two tensors that differ at most in their number of heads.
    tensors: tuple[Tensor, ...]
    #: [positions, columns] or [1 or batch, positions, columns]. Holds angles where ``sin`` is None.
    cos: Tensor
    sin: Tensor | None
    form: RopeForm
    out_dtype: torch.dtype
    #: The results' axes from outermost to innermost in memory. None follows each input.
    out_order: tuple[int, ...] | None = None
    #: For "thd", contiguous bounds of the sequences before any context-parallel split.
    cu_seqlens: Tensor | None = None
    #: Contiguous first positions, one for each sequence.
    offsets: Tensor | None = None

    def kind(self) -> RopeKind:
        first, cos = self.tensors[0], self.cos
        head_axis = LAYOUT_AXES[self.form.layout][2]
        return RopeKind(
            first.device,
            first.dtype,
            self.out_dtype,
            cos.dtype,
            self.form._replace(image_width=2) if self.form.image_width else self.form,
            tuple([tensor.shape[head_axis] for tensor in self.tensors]),
            first.shape[-1],
            self.sin is None,
            cos.ndim == 3 and cos.shape[0] > 1,
            self.cu_seqlens is not None,
            self.offsets is not None,
        )

    def size(self) -> int:
        return self.tensors[0].numel()

    def image_halves(self) -> list[tuple[slice, RopeCall]]:
        """A call with ``image_width`` as two ordinary ones, each with the channels that it covers."""
        width, length = self.form.image_width, self.tensors[0].shape[1]
        token = torch.arange(length, device=self.cos.device)
        halves = []
        for half, rows in enumerate((token // width, length // width + token % width)):
            channels = slice(half * self.form.width, (half + 1) * self.form.width)
            plain = self._replace(
                tensors=tuple(x[..., channels] for x in self.tensors),
                cos=self.cos[..., rows, :],
                sin=None if self.sin is None else self.sin[..., rows, :],
                form=self.form._replace(image_width=0),
            )
            halves.append((channels, plain))
        return halves

    def new_result(self, like: Tensor) -> Tensor:
        return _new_result(self.out_dtype, self.out_order, like)

    def allocator(self) -> Callable[[Tensor], Tensor]:
        """``new_result``, without a hold on this call's tensors."""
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

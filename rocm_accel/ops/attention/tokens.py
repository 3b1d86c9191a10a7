"""Taking tokens out of a tensor for a launch, and putting the results back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import methodcaller

import torch
from torch import Tensor

#: Token numbers: a range of step 1 or -1, or an index.
Tokens = range | Tensor
#: Counted from the end, the token axis is the same with and without a batch axis.
_AXIS = -3


def take(tensor: Tensor, tokens: Tokens, axis: int = _AXIS) -> Tensor:
    if isinstance(tokens, Tensor):
        return tensor.index_select(axis, tokens)
    if tokens.step < 0:
        return take(tensor, tokens[::-1], axis).flip(axis)
    return tensor if len(tokens) == tensor.shape[axis] else tensor.narrow(axis, tokens.start, len(tokens))


def taker(tokens: Tokens, length: int) -> Callable[[Tensor], Tensor] | None:
    """Binds ``take`` to tensors with this many tokens. None means that all of them are taken as they lie."""
    if isinstance(tokens, Tensor):
        return methodcaller("index_select", _AXIS, tokens)
    if tokens.step < 0:
        return lambda tensor: take(tensor, tokens)
    return None if len(tokens) == length else methodcaller("narrow", _AXIS, tokens.start, len(tokens))


def assemble(parts: Sequence[tuple[Tokens, Tensor]], like: Tensor, channels: int, overlap: bool) -> Tensor:
    """Gives the sum of the parts, and zero elsewhere, in a tensor with ``like``'s tokens and heads."""
    shape = (*like.shape[:-1], channels)
    if len(parts) == 1 and isinstance(parts[0][0], range) and parts[0][0] == range(shape[_AXIS]):
        return parts[0][1]
    complete = not overlap and sum(len(tokens) for tokens, _ in parts) == shape[_AXIS]
    whole = like.new_empty(shape) if complete else like.new_zeros(shape)
    for tokens, part in parts:
        if isinstance(tokens, range):
            target, source = (
                (take(whole, tokens), part)
                if tokens.step > 0
                else (take(whole, tokens[::-1]), part.flip(_AXIS))
            )
            (target.add_ if overlap else target.copy_)(source)
        elif overlap:
            whole.index_add_(_AXIS, tokens, part)
        else:
            _as_int64(whole, part).index_copy_(_AXIS, tokens, _as_int64(part, whole))
    return whole


def _as_int64(tensor: Tensor, partner: Tensor) -> Tensor:
    """An indexed copy does index arithmetic for each element, so fewer and wider elements are faster."""
    for x in (tensor, partner):
        if not x.is_contiguous() or (x.shape[-1] * x.element_size()) % 8 or x.data_ptr() % 8:
            return tensor
    return tensor.view(torch.int64)

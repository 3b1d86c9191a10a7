"""What a model has done to its head's output, as far as the fused loss can do the same."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
Step = Callable[[Tensor], Tensor]


def apply_steps(steps: tuple[Step, ...], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


class Formula(NamedTuple):
    """``factor * z``, or ``factor * tanh(inner_factor * z)``, for the selected tokens of the head's ``z``."""

    #: Each takes some of the tokens, or rearranges them, in a tensor of shape [..., any size].
    selections: tuple[Step, ...] = ()
    #: The two factors stand for these ops.
    pointwise: tuple[Step, ...] = ()
    factor: float = 1.0
    inner_factor: float | None = None

    def scale_and_softcap(self) -> tuple[float, float | None]:
        if self.inner_factor is None:
            return self.factor, None
        return self.inner_factor * self.factor, self.factor

    def leads_to(self, later: Formula) -> bool:
        return all(theirs[: len(ours)] == ours for ours, theirs in zip(self[:2], later[:2], strict=True))

    def after_selection(self, selection: Step) -> Formula:
        return self._replace(selections=(*self.selections, selection))

    def after_pointwise(self, op: Any, logits: Tensor, args: Any, kwargs: dict[str, Any]) -> Formula | None:
        after = self._replace(pointwise=(*self.pointwise, lambda x: op(x, *args, **kwargs)))
        if op in (aten.mul.Tensor, aten.div.Tensor) and type(args[0]) in (int, float) and args[0]:
            factor = self.factor * args[0] if op is aten.mul.Tensor else self.factor / args[0]
            return after._replace(factor=factor) if factor and math.isfinite(factor) else None
        if op is aten.tanh.default and self.inner_factor is None:
            return after._replace(factor=1.0, inner_factor=self.factor)
        if op in (aten.clone.default, aten._to_copy.default):
            unchanged = {
                "dtype": (logits.dtype, torch.float32),
                "device": (logits.device,),
                "layout": (torch.strided,),
                "memory_format": (torch.contiguous_format, torch.preserve_format),
            }
            if all(not value or value in unchanged.get(name, ()) for name, value in kwargs.items()):
                return after
        return None


def as_selection(op: Any, logits: Tensor, args: Any) -> Step | None:
    """Return None unless the op leaves each token's logits whole."""
    last = logits.ndim - 1
    if op in (aten.view.default, aten._unsafe_view.default) and args[0][-1:] == [logits.shape[-1]]:
        return lambda x: x.reshape(*args[0][:-1], x.shape[-1])
    if op in (aten.slice.Tensor, aten.select.int) and (args[0] if args else 0) % logits.ndim != last:
        return lambda x: op(x, *args)
    # Older versions of torch also record the colon in ``logits[..., :-1, :]``.
    if op is aten.alias.default or (op is aten.slice.Tensor and args[1:] == (0, sys.maxsize)):
        return lambda x: x
    if op is aten.index.Tensor:
        indexed = sum(x.ndim if x is not None and x.dtype == torch.bool else 1 for x in args[0])
        if indexed <= last and all(x is None or x.dtype in (torch.bool, torch.long) for x in args[0]):
            return lambda x: op(x, *args)
    return None

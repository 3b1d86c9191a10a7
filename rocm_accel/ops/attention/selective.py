"""Attention inside a selective checkpoint, whose policy keeps the results of the aten ops that it names.

Policies name the ops that SDPA calls, which our back ends do not. So the checkpoint is shown one of those,
and our kernels run in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from rocm_accel.ops.attention.call import CAUSAL, FULL
from rocm_accel.system import devices, torch_internals

_P = ParamSpec("_P")
_T = TypeVar("_T")
_INTERNALS = ("dispatch_stack_length", "SelectiveForward", "SelectiveReplay", "top_mode", "without_top_mode")
_IS_SUPPORTED = all(map(torch_internals.find, (*_INTERNALS, "make_wrapper_subclass", "no_torch_function")))


def is_active() -> bool:
    if not (_IS_SUPPORTED and torch_internals.dispatch_stack_length()):
        return False
    return isinstance(
        torch_internals.top_mode(), (torch_internals.SelectiveForward, torch_internals.SelectiveReplay)
    )


def unseen(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Hides work whose result we keep. The checkpoint matches ops by count, and only one pass does them."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not is_active():
            return function(*args, **kwargs)
        with torch_internals.without_top_mode():
            return run(*args, **kwargs)

    return run


class _Operand(Tensor):
    """It holds no values. torch asks the modes first, and then this class, unless a mode has the answer."""

    results: Callable[[], tuple[Any, ...]]
    __torch_function__ = torch_internals.find("no_torch_function")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return args[0].results()


def as_sdpa(attend: Callable[..., Any], tensors: Sequence[Any], schedule: Any) -> tuple[Tensor, list[Any]]:
    """Runs ``attend(*tensors)``. A recomputation whose policy keeps SDPA's op gets the output alone."""
    aten, (query, key, value, bias, *_), results = torch.ops.aten, tensors, []
    queries, _, window, _, uncut = schedule.launches[0]
    is_cut = schedule.packed or uncut or len(queries) != query.shape[1]
    unused = query.new_empty(0)
    others: list[Tensor | int]
    if devices.platform(query.device) == "cpu":
        op, options, others = aten._scaled_dot_product_flash_attention_for_cpu, [], [unused]
    elif is_cut or bias is not None or window not in (FULL, CAUSAL):
        op, options, others = aten._scaled_dot_product_efficient_attention, [None, True], [*[unused] * 3]
    else:
        op, options = aten._scaled_dot_product_flash_attention, []
        others = [unused, unused, unused, 0, 0, unused, unused, unused]
    batch, heads = query.shape[:-3].numel(), query.shape[-2]
    operands = [
        torch_internals.make_wrapper_subclass(
            _Operand, (batch, heads, x.shape[-3], x.shape[-1]), dtype=x.dtype, device=x.device
        )
        for x in (query, key, value)
    ]

    def compute() -> tuple[Any, ...]:
        out, parts = attend(*tensors)
        results.extend(parts)
        return out, *others

    operands[0].results = compute
    return op.default(*operands, *options)[0], results

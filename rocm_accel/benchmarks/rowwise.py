"""Comparing functions whose speed is bound by memory, such as norms and gated activations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rocm_accel.measuring.comparison import Comparison, Contender, Work

Function = Callable[..., Tensor]


def compare(
    stock: Function, others: Mapping[str, Function], inputs: Sequence[Tensor], copies: float | None
) -> Comparison:
    """Both passes, beside so many copies of the first input. With no copies, one small forward call."""
    first = inputs[0]
    grad = None if copies is None else torch.randn_like(first)

    def work(function: Function, dtype: torch.dtype = first.dtype) -> Work:
        # Copies, because Liger writes to its inputs and to the gradient.
        leaves = [x.to(dtype, copy=True).requires_grad_(grad is not None) for x in inputs]
        if grad is None:
            return lambda: [function(*leaves)]
        own_grad = grad.to(dtype, copy=True)
        return lambda: [out := function(*leaves), *torch.autograd.grad(out, leaves, own_grad)]

    def copy() -> Work:
        source = first.new_empty(int(first.numel() * (copies or 0)))
        return lambda: [source.clone()]

    functions = {"stock": stock, **others}
    if first.is_cuda:
        functions["torch.compile"] = torch.compile(stock, dynamic=False)
    contenders = [
        Contender.of(name, functools.partial(work, function)) for name, function in functions.items()
    ]
    expected = [y.detach() for y in work(stock, torch.float32)()]
    if copies is None:
        return Comparison(contenders, "call", expected)
    limit = Contender.of("memory limit", copy)._replace(checked=False)
    return Comparison([limit, *contenders], "kernel", expected)

"""Computing a stand-in's real tensor late, with the values and gradients that it would have had at once."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rocm_accel import torch_internals

_T = TypeVar("_T", bound=Tensor)
_Hook = Callable[[Tensor], Tensor | None]


class Recipe:
    """A computation, the modes in which it was asked for, and its result once it has run."""

    def __init__(
        self, compute: Callable[..., Tensor], sources: Sequence[Tensor | None], device: torch.device
    ) -> None:
        self.compute, self.sources = compute, tuple(sources)
        self.result: Tensor | None = None
        self.hooks: OrderedDict[int, _Hook] = OrderedDict()
        self.needs_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in sources)
        self._is_inference = torch.is_inference_mode_enabled()
        kind = device.type
        self._autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    def materialize(self) -> Tensor:
        if self.result is None:
            self.result = self.run(self.sources)
        return self.result

    def run(self, sources: Sequence[Tensor | None]) -> Tensor:
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(self._is_inference))
            modes.enter_context(torch.set_grad_enabled(self.needs_grad))
            modes.enter_context(torch.autocast(*self._autocast, cache_enabled=False))
            if self.needs_grad:
                # A checkpoint around the first use must not count these tensors: its recomputation won't.
                modes.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack, _unpack))
            result = self.compute(*sources)
        if hooks := self.hooks:
            result.register_hook(lambda grad: _run_hooks(hooks, grad))
        return result

    def register_hook(self, hook: _Hook) -> RemovableHandle:
        handle = RemovableHandle(self.hooks)
        self.hooks[handle.id] = hook
        return handle


def _run_hooks(hooks: OrderedDict[int, _Hook], grad: Tensor) -> Tensor:
    for hook in list(hooks.values()):
        if (replaced := hook(grad)) is not None:
            grad = replaced
    return grad


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), torch_internals.version_of(tensor)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if torch_internals.version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation"
        )
    return tensor


def attach_to_graph(make_stand_in: Callable[[], _T], recipe: Recipe) -> _T:
    """A custom ``autograd.Function`` links to its input's own node before any Python code of ours runs."""
    if not recipe.needs_grad:
        return make_stand_in()
    return cast(_T, _Deferred.apply(make_stand_in, recipe, *recipe.sources))


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make_stand_in: Callable[[], Tensor], recipe: Recipe, *sources: Any) -> Tensor:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        return make_stand_in()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        with torch.enable_grad():
            # Through views, so that the hooks of the sources themselves run only once.
            views = [None if x is None else x.view_as(x) for x in ctx.recipe.sources]
        needs = ctx.needs_input_grad[2:]
        wanted: list[Any] = [view for view, needed in zip(views, needs, strict=True) if needed]
        grads = iter(
            torch.autograd.grad(
                ctx.recipe.run(views), wanted, grad, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        )
        return None, None, *(next(grads) if needed else None for needed in needs)


def follow_edits(stand_in: Tensor, real: Tensor) -> None:
    """After an edit in place, send the stand-in's gradient through the real tensor's new history."""
    with torch_internals.DisableTorchFunction(), torch.enable_grad():
        _Edited.apply(stand_in, real)


class _Edited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, real: Tensor) -> Tensor:
        ctx.mark_dirty(stand_in)
        return stand_in

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad

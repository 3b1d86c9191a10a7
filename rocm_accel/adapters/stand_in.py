"""A tensor that is computed only when something needs its values.

A ``StandIn`` answers questions about its shape and type by itself, and a subclass may understand further
uses. At the first use that neither understands, the real tensor is computed. From then on every use goes to
that one tensor, so edits are kept and views share its memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rocm_accel.system import torch_internals

_INTERNALS = ("make_wrapper_subclass", "forbid_data_pointer", "DisableTorchFunction", "tree_map_only")
#: Without these names, callers must make the real tensor at once.
HAS_STAND_INS = all(map(torch_internals.find, _INTERNALS))
_S = TypeVar("_S", bound="StandIn")
_PROPERTIES = (
    *("shape", "ndim", "dtype", "itemsize", "nbytes", "device", "layout", "requires_grad", "is_leaf"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized", "is_mkldnn"),
)
_QUESTIONS = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(Tensor.size, Tensor.dim, Tensor.ndimension, Tensor.numel, Tensor.nelement, Tensor.__len__),
        *(Tensor.element_size, Tensor.get_device, Tensor.stride, Tensor.storage_offset),
        Tensor.is_contiguous,
        *(Tensor.is_floating_point, Tensor.is_complex, torch.is_floating_point, torch.is_complex),
        *(Tensor.is_inference, Tensor.is_neg, Tensor.is_conj),
        *map(torch_internals.find, ("is_view", "base_of")),
    )
)
_CONVERSIONS = frozenset(
    (Tensor.to, Tensor.contiguous, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.double, Tensor.bool)
)


class Recipe:
    """A computation without gradients, the modes in which it was asked for, and in time its result."""

    def __init__(self, compute: Callable[[], Tensor], device: torch.device) -> None:
        self.compute = compute
        self.result: Tensor | None = None
        self._is_inference = torch.is_inference_mode_enabled()
        kind = device.type
        self._autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    def materialize(self) -> Tensor:
        if self.result is None:
            self.result = self.run()
        return self.result

    def run(self) -> Tensor:
        with (
            torch.inference_mode(self._is_inference),
            torch.no_grad(),
            torch.autocast(*self._autocast, cache_enabled=False),
        ):
            return self.compute()


class StandIn(Tensor):
    """``from_recipe`` makes one."""

    recipe: Recipe

    @classmethod
    def from_recipe(
        cls: type[_S],
        recipe: Recipe,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
        storage_offset: int | None = None,
    ) -> _S:
        """Stand-ins that share a recipe become the same real tensor."""
        stand_in: _S = torch_internals.make_wrapper_subclass(
            cls, shape, strides, storage_offset, dtype=dtype, device=device
        )
        # C code that takes the memory without asking would otherwise read from a null pointer.
        torch_internals.forbid_data_pointer(stand_in)
        stand_in.recipe = recipe
        return stand_in

    @property
    def is_materialized(self) -> bool:
        return self.recipe.result is not None

    def materialize(self) -> Tensor:
        return self.recipe.materialize()

    def understand(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A subclass may return the result of ``func(self, *args, **kwargs)`` here.

        It is not asked once the tensor is materialized.
        """
        return NotImplemented

    @classmethod
    # A traced computation would not be kept, and edits of its result would be lost.
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, StandIn) and not first.is_materialized:
            if func in _QUESTIONS:
                with torch_internals.DisableTorchFunction():
                    return func(*args, **kwargs)
            if func in _CONVERSIONS and first._is_unchanged_by(func, args[1:], kwargs):
                return first
            if (result := first.understand(func, args[1:], kwargs)) is not NotImplemented:
                return result
        return _on_real_tensors(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Serves calls from C++, such as ``torch.tensor``, which autograd has already recorded."""
        args, kwargs = torch_internals.tree_map_only(
            StandIn, lambda x: x.materialize().detach(), (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """This is the one public method that skips ``__torch_function__`` and changes the tensor."""
        return _on_real_tensors(Tensor.set_, (self, *args), kwargs)

    def _is_unchanged_by(self, conversion: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if "memory_format" in kwargs:
            return False
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return conversion(empty, *args, **kwargs) is empty


def _on_real_tensors(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    histories = []

    def real(stand_in: StandIn) -> Tensor:
        tensor = stand_in.materialize()
        histories.append((stand_in, tensor, tensor.grad_fn))
        return tensor

    args, kwargs = torch_internals.tree_map_only(StandIn, real, (args, kwargs))
    # A stand-in inside a container that was not searched would come back here for ever.
    if not histories:
        with torch_internals.DisableTorchFunction():
            return func(*args, **kwargs)
    result = func(*args, **kwargs)
    for stand_in, tensor, grad_fn in histories:
        if tensor.grad_fn is not grad_fn and tensor.requires_grad:
            with torch_internals.DisableTorchFunction(), torch.enable_grad():
                _Edited.apply(stand_in, tensor)
    return result


class _Edited(torch.autograd.Function):
    """After an edit in place, it sends the stand-in's gradient through the real tensor's new history."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, real: Tensor) -> Tensor:
        ctx.mark_dirty(stand_in)
        return stand_in

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad

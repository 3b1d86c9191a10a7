"""A mask that travels through the model as a description, and turns dense for good once it is looked at."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.stand_in import Recipe, StandIn
from rocm_accel.adapters.transformers.attention import traced_views
from rocm_accel.ops.attention.call import Window
from rocm_accel.ops.attention.mask import Mask, TensorMasking
from rocm_accel.ops.attention.masking import Masking, dense_masking
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.ops.attention.selective import unseen
from rocm_accel.system import devices

EDITED = "the model edited the mask in place"
_PARTS = ("positions", "keep", "documents", "blocks", "built")
_ALIASING_OPS = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


@dataclasses.dataclass(eq=False)
class _Shared:
    """What a mask has in common with its detached aliases."""

    recipe: Recipe
    #: The shape and dtype are copied here, because asking a tensor subclass for them takes microseconds.
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: A string says why the mask is the host's from now on.
    masking: Masking | str | None = None
    #: The first query's position, where it is known without asking the device.
    first_position: int | None = None
    readback: Readback | None = None
    #: Whether its documents are the rows of a padded batch, whose schedule was made along with it.
    is_unpadded: bool = False
    #: The layers' calls that have been routed with this mask.
    served: Any = None


class LazyMask(StandIn):
    """Stands for the host's [batch, 1, queries, keys] mask: boolean, or additive in a float dtype.

    It can be traced, so a mask made outside a compiled region can be passed into one.
    """

    #: These five make a ``Mask``.
    window: Window
    positions: Tensor
    keep: Tensor | None
    documents: Tensor | None
    blocks: Tensor | None
    shared: _Shared

    @classmethod
    def of(cls, mask: Mask, shape: tuple[int, ...], dtype: torch.dtype) -> LazyMask:
        device = mask.positions.device
        recipe = Recipe(functools.partial(_dense_once, mask, shape, dtype), device)
        lazy = cls.from_recipe(recipe, shape, dtype, device)
        lazy.window, lazy.positions, lazy.keep, lazy.documents, lazy.blocks = mask
        lazy.shared = _Shared(recipe, shape, dtype)
        return lazy

    @property
    def built(self) -> Tensor | None:
        """Gives the dense mask, once there is one. Whoever has it may have edited it."""
        return self.shared.recipe.result

    def description(self) -> Mask:
        return Mask(self.window, self.positions, self.keep, self.documents, self.blocks)

    def expect_schedule(self) -> None:
        """Has its values come to the CPU in one transfer with those of this forward pass's other masks."""
        # Compiled layers get only the tensors, and find the transfer on one. Detaching avoids a cycle.
        self.shared.readback = Readback(self.positions.detach(), self.keep, self.documents)
        self.positions.readback = self.shared.readback  # type: ignore[attr-defined]

    def leave_to_host(self, reason: str) -> None:
        """From now on the host gets this mask, in every layer and in every recomputation."""
        self.shared.masking = reason

    @unseen
    def masking(self) -> Masking | str:
        """Says how to run this mask without building it, or why that cannot be done."""
        shared = self.shared
        if (built := self.built) is not None and not isinstance(shared.masking, str):
            if shared.masking is None:
                shared.masking = "the model read, copied or edited the mask, which made it dense"
            elif (built.shape, built.dtype) != (shared.shape, shared.dtype) or not is_as_described(
                built, self.description()
            ):
                # Otherwise the masking stays: earlier layers ran on it, and so must their recomputation.
                shared.masking = EDITED
        if shared.masking is None:
            _, _, queries, keys = shared.shape
            if (
                first := shared.first_position
            ) is not None and self.keep is self.documents is self.blocks is None:
                shared.masking = dense_masking(queries, keys, first, self.window)
            else:
                shared.masking = TensorMasking(self.description(), keys, shared.readback)
        return shared.masking

    def understand(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A checkpoint detaches its inputs and sets ``requires_grad``, which must not change the route."""
        if func is Tensor.detach and self.built is None:
            return self._alias()
        if func == Tensor.requires_grad.__set__ and args[0] is False:  # type: ignore[attr-defined]
            return None
        return NotImplemented

    def as_subclass(self, cls: Any) -> Any:
        """In torch 2.6 this method skips ``__torch_function__``."""
        return self.materialize().as_subclass(cls)

    def _alias(self) -> LazyMask:
        original = self.shared.recipe
        recipe = Recipe(lambda: original.materialize().detach(), self.device)
        alias = self.from_recipe(recipe, self.shape, self.dtype, self.device)
        alias.window, alias.positions, alias.keep, alias.documents, alias.blocks = self.description()
        alias.shared = self.shared
        return alias

    # The rest lets torch.compile take the mask as an input.

    __torch_function__ = traced_views.HiddenFromCompiler()

    @classmethod
    # Between two graphs the compiler would trace this too, and the dense mask would not be kept.
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op in _ALIASING_OPS and type(args[0].positions) is Tensor:
            return args[0]._alias()
        if traced_views.is_tracing():
            return traced_views.read_only(cls, cls._values, op, args, kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _values(self) -> Tensor:
        if type(self.positions) is Tensor:
            return self.materialize()
        # A tensor made while tracing belongs to that one trace, so it is not kept.
        return _dense(self.description(), self.shape, self.dtype) if self.built is None else self.built

    def __repr__(self) -> str:  # type: ignore[override]
        # The compiler prints a traced mask, which has no values, when it breaks a graph.
        return repr(self.materialize()) if type(self.positions) is Tensor else "LazyMask(...)"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return [name for name in _PARTS if getattr(self, name) is not None], (self.dtype, *self.window)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Any, ...], shape: Any, strides: Any
    ) -> LazyMask:
        dtype, left, right = context
        mask = Mask(
            Window(left, right),
            parts["positions"],
            parts.get("keep"),
            parts.get("documents"),
            parts.get("blocks"),
        )
        lazy = LazyMask.of(mask, shape, dtype)
        lazy.recipe.result = parts.get("built")
        return lazy


def is_as_described(dense: Tensor, mask: Mask) -> bool:
    """Compares the values, since only they show every edit."""
    if dense.requires_grad or devices.is_capturing(dense.device):
        return False
    return torch.equal(dense, _dense_once(mask, dense.shape, dense.dtype))


def _dense(mask: Mask, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    seen = mask.visible(shape[-1])
    if dtype != torch.bool:
        seen = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    return seen.expand(shape).clone(memory_format=torch.contiguous_format)


_dense_once = unseen(_dense)

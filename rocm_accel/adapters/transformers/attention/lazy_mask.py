"""A mask that travels through the model as a description, and turns dense only for whoever looks at it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_map_only

from rocm_accel import devices
from rocm_accel.adapters.transformers.attention import traced_edits
from rocm_accel.ops.attention.call import Window
from rocm_accel.ops.attention.mask import UNREADABLE, Mask
from rocm_accel.ops.attention.pieces import Span
from rocm_accel.ops.attention.schedules import Plan, dense_plan
from rocm_accel.ops.readback import Readback

_PARTS = ("positions", "keep", "documents", "edited")
_aten = torch.ops.aten
_ALIASING_OPS = (_aten.detach.default, _aten.alias.default)


class _Derived:
    """What has been worked out from a mask. Its aliases share it."""

    dense: Tensor | None = None
    plan: Plan | str | None = None
    #: The first query's position, where it is known without asking the device.
    first_position: int | None = None
    readback: Readback | None = None


class LazyMask(Tensor):
    """Stands for the host's [batch, 1, queries, keys] mask: boolean, or additive in a float dtype.

    It can be traced, so a mask made outside a compiled region can be passed into one.
    """

    #: These four make a ``Mask``.
    window: Window
    positions: Tensor
    keep: Tensor | None
    documents: Tensor | None
    #: The dense mask, once the model has edited it and the compiler has to know.
    edited: Tensor | None = None
    derived: _Derived

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[LazyMask],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        window: Window,
        positions: Tensor,
        keep: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> LazyMask:
        with _versioned():
            mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=positions.device)
        mask.positions, mask.keep, mask.documents = positions, keep, documents
        mask.window, mask.derived = window, _Derived()
        return mask

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def expect_plan(self) -> None:
        """Have its values come to the host with those of any other mask of this forward pass."""
        # An alias, or the attribute would make a cycle. Compiled layers see only the tensor.
        self.derived.readback = Readback(self.positions.detach(), self.keep, self.documents)
        self.positions.readback = self.derived.readback  # type: ignore[attr-defined]

    def is_edited(self) -> bool:
        return self._version > 0 or self.edited is not None

    def give_up(self, reason: str) -> None:
        """From now on the host gets this mask, in every layer and in every recomputation."""
        self.derived.plan = reason

    def dense(self) -> Tensor:
        if self.edited is not None:
            return self.edited
        if self.derived.dense is not None:
            return self.derived.dense
        seen = Mask(self.window, self.positions, self.keep, self.documents).visible(self.shape[-1])
        if self.dtype != torch.bool:
            seen = torch.zeros_like(seen, dtype=self.dtype).masked_fill(~seen, torch.finfo(self.dtype).min)
        with _versioned():
            dense = seen.expand(self.shape).clone(memory_format=torch.contiguous_format)
        # A tensor made while tracing belongs to that one trace, and so does a functionalised mask.
        is_real = type(dense) is Tensor and not torch.compiler.is_compiling()
        if is_real or isinstance(self.positions, FunctionalTensor):
            self.derived.dense = dense
        return dense

    def plan(self) -> Plan | str:
        """How to run this mask without building it, or why that cannot be done."""
        if self.is_edited():
            return "the model edited the mask in place"
        if self.derived.plan is None:
            _, _, queries, keys = self.shape
            if (first := self.derived.first_position) is not None and self.keep is self.documents is None:
                self.derived.plan = dense_plan(Span(range(queries), range(keys), first), self.window)
            elif devices.is_capturing(self.device):
                return UNREADABLE
            else:
                mask = Mask(self.window, self.positions, self.keep, self.documents)
                self.derived.plan = mask.plan(
                    keys,
                    (self.derived.readback or Readback(mask.positions, mask.keep, mask.documents)).values(),
                )
        return self.derived.plan

    @classmethod
    # Between two graphs the compiler would trace this too, and the dense mask would not be kept.
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := _decomposed(op, args, kwargs)) is not NotImplemented:
            return result
        if args and isinstance(mask := args[0], cls):
            if not isinstance(mask.positions, FakeTensor) or active_fake_mode():
                mask.check_if_traced(op)
            elif op not in _ALIASING_OPS:
                # A view that was taken eagerly enters a graph, and the compiler makes it again from its base.
                with mask.positions.fake_mode:
                    return op(mask.dense(), *args[1:], **kwargs)
            if op in _ALIASING_OPS:
                # Checkpointing detaches its inputs, and must find the same route when it recomputes.
                alias = cls(mask.shape, mask.dtype, mask.window, mask.positions, mask.keep, mask.documents)
                alias.derived, alias.edited = mask.derived, mask.edited
                return alias
        dense_args, dense_kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        result = op(*dense_args, **dense_kwargs)
        source = args[1] if op is _aten.copy_.default else args[0] if op is _aten._to_copy.default else None
        if isinstance(source, cls) and result.is_cpu and result.dtype == source.dtype:
            # A checkpointed layer will be recomputed from that copy, and both passes must take one route.
            source.give_up("the mask was copied to the CPU, as activation offloading does")
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        self.check_if_traced(_aten.index_put_.default)
        super().__setitem__(index, value)

    def check_if_traced(self, op: Any) -> None:
        if type(self.positions) is not Tensor:
            traced_edits.check(op, self)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if self._version and type(self.derived.dense) is Tensor:
            self.edited = self.derived.dense
        return [name for name in _PARTS if getattr(self, name) is not None], (self.dtype, *self.window)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Any, ...], shape: Any, strides: Any
    ) -> LazyMask:
        dtype, left, right = context
        mask = LazyMask(shape, dtype, Window(left, right), parts["positions"], *map(parts.get, _PARTS[1:3]))
        mask.edited = parts.get("edited")
        return mask

    # These do not go through dispatch.
    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        self.give_up("the mask was handed to NumPy, which can edit it unnoticed")
        return self.dense().numpy(force=force)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)}, dtype={self.dtype}, {self.window})"


def _decomposed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In inference mode composite ops arrive whole.

    Many have nothing to do, and a view that one took of the dense mask could be edited unnoticed.
    """
    tracks_views = torch._C.DispatchKey.ADInplaceOrView
    if op.has_kernel_for_dispatch_key(tracks_views):
        return NotImplemented
    with torch._C._SetExcludeDispatchKeyGuard(tracks_views, False):
        return op.decompose(*args, **kwargs)


def _versioned() -> contextlib.AbstractContextManager[Any]:
    """Edits are noticed by a tensor's version, which those made in inference mode lack."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()

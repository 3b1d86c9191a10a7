"""A mask that travels through the model as a description, and turns dense only for whoever looks at it."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ... import _device
from ..._attention_call import Window
from ...ops._pieces import Span
from ...ops._plan import Plan, dense_plan, documents_plan, padded_plan

_PARTS = ("positions", "keep", "documents")
_aten = torch.ops.aten
_ALIASING_OPS = (_aten.detach.default, _aten.alias.default)
#: In inference mode these arrive whole, even where they have nothing to do.
_OFTEN_IDLE_OPS = (_aten.to, _aten.contiguous)


class _Derived:
    """What has been worked out from a mask. Its aliases share it."""

    dense: Tensor | None = None
    plan: Plan | str | None = None
    #: The first query's position, where it is known without asking the device.
    first_position: int | None = None


class LazyMask(Tensor):
    """Stands for the host's [batch, 1, queries, keys] mask: boolean, or additive in a float dtype.

    It can be traced, so a mask made outside a compiled region can be passed into one.
    """

    #: [queries]: where each query stands among the keys.
    positions: Tensor
    #: [batch, keys]: which keys are not padding.
    keep: Tensor | None
    #: [batch, length]: each token's document.
    documents: Tensor | None
    window: Window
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

    def is_edited(self) -> bool:
        return self._version > 0

    def give_up(self, reason: str) -> None:
        """From now on the host gets this mask, in every layer and in every recomputation."""
        self.derived.plan = reason

    def dense(self) -> Tensor:
        if self.derived.dense is not None:
            return self.derived.dense
        seen = self.window.visible(self.positions, self.shape[-1])[None]
        if self.keep is not None:
            seen = seen & self.keep[:, None]
        if self.documents is not None:
            seen = seen & (self.documents[:, :, None] == self.documents[:, None])
        if self.dtype != torch.bool:
            seen = torch.zeros_like(seen, dtype=self.dtype).masked_fill(~seen, torch.finfo(self.dtype).min)
        with _versioned():
            dense = seen[:, None].expand(self.shape).clone(memory_format=torch.contiguous_format)
        # A tensor made while tracing belongs to that one trace.
        if type(dense) is Tensor and not torch.compiler.is_compiling():
            self.derived.dense = dense
        return dense

    def plan(self) -> Plan | str:
        """How to run this mask without building it, or why that cannot be done."""
        if self.is_edited():
            return "the model edited the mask in place"
        if self.derived.plan is None:
            on_device = (
                self.derived.first_position is None or self.keep is not None or self.documents is not None
            )
            if on_device and _device.is_capturing(self.device):
                return "the mask's lengths cannot be read during graph capture"
            self.derived.plan = self._make_plan()
        return self.derived.plan

    def _make_plan(self) -> Plan | str:
        batch, _, queries, keys = self.shape
        first = self.derived.first_position
        positions, keep, documents = _to_host(
            self.positions if first is None else None, self.keep, self.documents
        )
        if positions is not None:
            if (np.diff(positions) != 1).any():
                return "the queries' positions are not consecutive"
            first = int(positions[0])
        assert first is not None
        if documents is not None and (steps := np.diff(documents)).any():
            if keep is not None or first or (steps < 0).any():
                return "packed documents come with padding, with a cache, or out of order"
            starts = np.flatnonzero(np.insert(steps, 0, 1, axis=1))
            return documents_plan(starts.tolist(), batch * queries, self.window, self.device)
        if keep is not None:
            return padded_plan(keep.astype(bool), queries, first, self.window, self.device)
        return dense_plan(Span(range(queries), range(keys), first), self.window)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op in _ALIASING_OPS:
            # Checkpointing detaches its inputs, and must find the same route when it recomputes.
            mask = args[0]
            alias = cls(mask.shape, mask.dtype, mask.window, mask.positions, mask.keep, mask.documents)
            alias.derived = mask.derived
            return alias
        kwargs = kwargs or {}
        if op.overloadpacket in _OFTEN_IDLE_OPS:
            return op.decompose(*args, **kwargs)
        dense_args, dense_kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        result = op(*dense_args, **dense_kwargs)
        source = args[1] if op is _aten.copy_.default else args[0] if op is _aten._to_copy.default else None
        if isinstance(source, cls) and result.is_cpu and result.dtype == source.dtype:
            # A checkpointed layer will be recomputed from that copy, and both passes must take one route.
            source.give_up("the mask was copied to the CPU, as activation offloading does")
        return result

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return [name for name in _PARTS if getattr(self, name) is not None], (self.dtype, *self.window)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Any, ...], shape: Any, strides: Any
    ) -> LazyMask:
        dtype, left, right = context
        return LazyMask(shape, dtype, Window(left, right), **parts)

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


def _versioned() -> contextlib.AbstractContextManager[Any]:
    """Edits are noticed by a tensor's version, which those made in inference mode lack."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def _to_host(*tensors: Tensor | None) -> list[NDArray[Any] | None]:
    """All in one transfer, so the host waits for the device once."""
    present = [tensor.flatten() for tensor in tensors if tensor is not None]
    if not present:
        return [None] * len(tensors)
    joined = (present[0] if len(present) == 1 else torch.cat(present)).cpu().numpy()
    pieces = iter(np.split(joined, np.cumsum([len(tensor) for tensor in present])))
    return [None if tensor is None else next(pieces).reshape(tensor.shape) for tensor in tensors]

"""Keeping edits of a ``LazyMask`` out of a compiled graph that takes the mask as an input.

The graph builds its own dense copy, so an edit there would be lost to later layers. Raising
``UnsupportedOperator`` makes the compiler run that code eagerly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from rocm_accel.adapters import stand_in
from rocm_accel.system import torch_internals

_INTERNALS = ("no_torch_function", "tracing_context", "UnsupportedOperator", "schema_of")
#: Without these names, masks stay dense.
IS_SUPPORTED = stand_in.HAS_STAND_INS and all(map(torch_internals.find, _INTERNALS))


def is_tracing() -> bool:
    return IS_SUPPORTED and torch_internals.tracing_context() is not None


class HiddenFromCompiler:
    """``StandIn.__torch_function__``, except while a graph is traced.

    The compiler then sees a plain wrapper subclass, which it can take apart, and builds no real mask.
    """

    @torch.compiler.disable
    def __get__(self, mask: Tensor | None, kind: type) -> Any:
        # torch reads this when the class is created, and crashes if that raises.
        return torch_internals.no_torch_function if is_tracing() else stand_in.StandIn.__torch_function__


def read_only(kind: type, values: Callable[[Any], Tensor], op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an op on the values of traced tensors of this kind, unless it would write to one."""
    for place, argument in enumerate(torch_internals.schema_of(op).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written = args[place] if place < len(args) else kwargs.get(argument.name)
            if any(
                isinstance(x, kind) for x in (written if isinstance(written, list | tuple) else [written])
            ):
                raise torch_internals.UnsupportedOperator(op)
    args, kwargs = torch_internals.tree_map_only(kind, values, (args, kwargs))
    result = op(*args, **kwargs)
    return torch_internals.tree_map_only(Tensor, _View.of, result) if op.is_view else result


class _View(Tensor):
    """A view of a traced mask. The graph may read it, but can neither edit nor return it."""

    viewed: Tensor
    __torch_function__ = torch_internals.find("no_torch_function")

    @classmethod
    def of(cls, x: Tensor) -> _View:
        view: _View = torch_internals.make_wrapper_subclass(
            cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype, device=x.device
        )
        view.viewed = x
        return view

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return read_only(cls, lambda view: view.viewed, op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return "a view of a LazyMask"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["viewed"], None

    @staticmethod
    def __tensor_unflatten__(*_: Any) -> NoReturn:
        """The compiler needs this to return a view, which later code could then edit."""
        raise torch_internals.UnsupportedOperator(torch.ops.aten.alias.default)

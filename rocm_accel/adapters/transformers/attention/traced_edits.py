"""A ``LazyMask`` as an input of a compiled graph.

The graph builds its own dense copy of the mask, so an edit there would be lost to later layers. Raising
``UnsupportedOperator`` has the compiler break its graph and run the edit eagerly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters import stand_in
from rocm_accel.system import torch_internals

_INTERNALS = (
    *("no_torch_function", "tracing_context", "UnsupportedOperator", "RestartAnalysis", "tracer_of_thread"),
    *("schema_of", "base_of"),
)
#: If not, masks stay dense.
IS_SUPPORTED = stand_in.IS_SUPPORTED and all(map(torch_internals.find, _INTERNALS))


class HiddenFromCompiler:
    """``StandIn.__torch_function__``, except while a graph is traced.

    The compiler then sees a plain wrapper subclass, which it can take apart, and builds no real mask.
    """

    @torch.compiler.disable
    def __get__(self, mask: Tensor | None, kind: type) -> Any:
        # torch reads this when the class is created, and crashes if that raises.
        if IS_SUPPORTED and torch_internals.tracing_context() is not None:
            return torch_internals.no_torch_function
        return stand_in.StandIn.__torch_function__


def keep_edit_out_of_graph(op: Any, mask: Tensor) -> None:
    """For an op on a mask that is being traced."""
    if torch_internals.schema_of(op).is_mutable:
        raise torch_internals.UnsupportedOperator(op)
    if op.is_view:
        _watch_view(op, mask)


def _watch_view(op: Any, mask: Tensor) -> None:
    """Most views are only read, and must break no graph. If one was edited, we trace again and break here."""
    if (tracer := getattr(torch_internals.tracer_of_thread, "current_tx", None)) is None:
        return
    # The first trace leaves its finding on Dynamo's speculation log, which is all that a restart keeps.
    log, version = tracer.speculation_log, torch_internals.version_of(mask)
    if getattr(log, "edits_a_mask", False):
        raise torch_internals.UnsupportedOperator(op)

    def trace_again_if_edited(module: torch.fx.GraphModule) -> None:
        if torch_internals.version_of(mask) != version or _returns_a_view(module.graph, type(mask)):
            log.clear()
            log.edits_a_mask = True
            raise torch_internals.RestartAnalysis(restart_reason="a view of an attention mask may be edited")

    tracer.output.add_graph_finalizer(trace_again_if_edited)


def _returns_a_view(graph: torch.fx.Graph, mask_type: type) -> bool:
    outputs = (node for end in graph.find_nodes(op="output") for node in end.all_input_nodes)
    values = (node.meta.get("example_value") for node in outputs if node.op != "placeholder")
    tensors = (value for value in values if isinstance(value, Tensor))
    return any(isinstance(x, mask_type) or isinstance(torch_internals.base_of(x), mask_type) for x in tensors)

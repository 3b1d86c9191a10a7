"""Keeping edits of a ``LazyMask`` out of compiled graphs, where they would go to a copy and be lost.

``UnsupportedOperatorException`` has the compiler break its graph and run the op eagerly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import UnsupportedOperatorException

from rocm_accel.ops.stand_in import StandIn


class HiddenFromCompiler:
    """``StandIn.__torch_function__``, except while a graph is traced.

    The compiler then sees a plain wrapper subclass, which it can take apart, and builds no real mask.
    """

    @torch.compiler.disable
    def __get__(self, mask: Tensor | None, kind: type) -> Any:
        if torch._guards.TracingContext.try_get() is not None:
            return torch._C._disabled_torch_function_impl
        return StandIn.__torch_function__


def check(op: Any, mask: Tensor) -> None:
    """For an op on a mask that is being traced."""
    if op._schema.is_mutable:
        raise UnsupportedOperatorException(op)
    if op.is_view:
        _watch_view(op, mask)


def _watch_view(op: Any, mask: Tensor) -> None:
    """Most views are only read, and must break no graph. Which are edited shows at the end of the trace."""
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.symbolic_convert import tls

    if (trace := getattr(tls, "current_tx", None)) is None:
        return
    # The log alone outlives a restart of this one compilation.
    log, version = trace.speculation_log, mask._version
    if getattr(log, "edits_a_mask", False):
        raise UnsupportedOperatorException(op)

    def trace_again_if_edited(module: torch.fx.GraphModule) -> None:
        if mask._version != version or _lets_a_view_out(module.graph, type(mask)):
            log.clear()
            log.edits_a_mask = True
            raise RestartAnalysis(restart_reason="a view of an attention mask may be edited")

    trace.output.add_graph_finalizer(trace_again_if_edited)


def _lets_a_view_out(graph: torch.fx.Graph, mask_type: type) -> bool:
    outputs = (node for end in graph.find_nodes(op="output") for node in end.all_input_nodes)
    values = (node.meta.get("example_value") for node in outputs if node.op != "placeholder")
    return any(isinstance(x, mask_type) or isinstance(getattr(x, "_base", None), mask_type) for x in values)

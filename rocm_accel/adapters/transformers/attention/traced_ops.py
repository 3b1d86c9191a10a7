"""Ops that look at the tensors of a graph while it is traced, which traced code cannot do itself.

Each is plain Python to the compiler: it runs on Dynamo's fake tensors, runs again in AOTAutograd, and leaves
only the ops that it calls. Dynamo takes no number from an op, so an answer is the constant shape of a tensor
that nothing reads. ``allow_in_graph`` would do the same, but turns off the cache of compiled graphs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from rocm_accel.adapters.guards import count_trace
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.attention.lazy_mask import EDITED, is_as_described
from rocm_accel.ops.attention.call import Window
from rocm_accel.ops.attention.compiled import MASKED, MaskedCall, with_dense_mask
from rocm_accel.ops.attention.mask import Mask
from rocm_accel.system.torch_internals import FunctionalTensor, has_data_mutation, version_of


def _op(function: Callable[..., Any]) -> None:
    name = f"rocm_accel::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "CompositeImplicitAutograd", function)


@_op
def traced_shape(x: Tensor) -> Tensor:
    """Has the sizes of the call that is being traced, with 0 for an unknown one. It adds no guard."""
    sizes: tuple[Any, ...] = x.shape
    return x.new_empty(()).expand([size if type(size) is int else size.node.hint or 0 for size in sizes])


@_op
def mark_as_new(mask: Tensor) -> None:
    """The mark is on this trace's fake tensor, so a mask from an earlier graph has none."""
    vars(mask)["is_new"] = True


@_op
def if_new_and_unedited(mask: Tensor) -> Tensor:
    """Has one element if the answer is yes, and otherwise none."""
    return mask.new_empty(int("is_new" in vars(mask) and not _may_be_edited(mask)))


@_op
def masked_attention_unless_edited(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float,
    dense: Tensor,
    left: int | None,
    right: int | None,
    positions: Tensor,
    keep: Tensor | None,
    documents: Tensor | None,
    on_cpu: Tensor,
    baseline: int,
    release: str,
) -> Tensor:
    """Catches the edits that Dynamo does not show: through ``.data`` and, in older releases, assignments.

    ``release`` keeps the compiler's cache on disk from serving what another release of ours made of this op.
    """
    mask = Mask(Window(left, right), positions, keep, documents)
    # A compiler without AOTAutograd runs this on real tensors.
    if is_as_described(dense, mask) if type(dense) is Tensor else not _may_be_edited(dense):
        tensors = query, key, value, None, sinks, positions, keep, documents, on_cpu
        return MASKED.run(MaskedCall(*tensors, scale, left, right, HOST, baseline))
    # AOTAutograd runs this more than once, and records only one of those runs.
    if type(dense) is Tensor or get_proxy_mode() is not None:
        count_trace(HOST, "attention", EDITED)
    return with_dense_mask(query, key, value, sinks, scale, dense).contiguous()


def _may_be_edited(mask: Tensor) -> bool:
    if mask.is_inference() or version_of(mask) > 0:
        return True
    return isinstance(mask, FunctionalTensor) and has_data_mutation(mask)

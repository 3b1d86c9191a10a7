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
from rocm_accel.ops.attention import ranges
from rocm_accel.ops.attention.call import Window
from rocm_accel.ops.attention.compiled import MASKED, RANGED, MaskedCall, RangedCall, with_dense_mask
from rocm_accel.ops.attention.mask import Mask
from rocm_accel.routing.op import Baseline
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
    softcap: float,
    dense: Tensor,
    left: int | None,
    right: int | None,
    positions: Tensor,
    keep: Tensor | None,
    documents: Tensor | None,
    summary: Tensor,
    is_uncut: bool,
    baseline: int,
    release: str,
) -> Tensor:
    """Catches the edits that Dynamo does not show: through ``.data`` and, in older releases, assignments.

    ``release`` keeps the compiler's cache on disk from serving what another release of ours made of this op.
    """
    mask = Mask(Window(left, right), positions, keep, documents)
    # A compiler without AOTAutograd runs this on real tensors.
    if is_as_described(dense, mask) if type(dense) is Tensor else not _may_be_edited(dense):
        return attend(query, key, value, sinks, scale, softcap, mask, summary, is_uncut, baseline)
    # AOTAutograd runs this more than once, and records only one of those runs.
    if type(dense) is Tensor or get_proxy_mode() is not None:
        count_trace(HOST, "attention", EDITED)
    return with_dense_mask(query, key, value, sinks, scale, dense, softcap).contiguous()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    mask: Mask,
    summary: Tensor,
    is_uncut: bool,
    baseline: int,
) -> Tensor:
    """``summary`` is the mask's table of ranges for an uncut call, and otherwise its values on the CPU."""
    tensors, options = (query, key, value, None, sinks), (scale, softcap, mask.window.left, mask.window.right)
    if not is_uncut:
        fields: Any = *tensors, mask.positions, mask.keep, mask.documents, summary, *options, HOST, baseline
        return MASKED.run(MaskedCall(*fields))
    out = RANGED.run(RangedCall(*tensors, summary, *options, False, HOST, baseline))
    if baseline == int(Baseline.UNFUSED) and sinks is None and mask.keep is not None:
        # In eager attention, a query that sees no key averages them all.
        blind = ranges.of_blind_queries(summary, query.shape[1])
        out = out + RANGED.run(RangedCall(*tensors, blind, *options, True, HOST, baseline))
    return out


def _may_be_edited(mask: Tensor) -> bool:
    if mask.is_inference() or version_of(mask) > 0:
        return True
    return isinstance(mask, FunctionalTensor) and has_data_mutation(mask)

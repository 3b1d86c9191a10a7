"""Deciding on one call of a model, and running it without its padding."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocm_accel.adapters.probing.probe import Probe
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.head import head_of, run_with_head, why_not_plain
from rocm_accel.adapters.transformers.unpad import obstacles
from rocm_accel.adapters.transformers.unpad.packed_batch import PackedBatch, PaddingStays
from rocm_accel.adapters.transformers.unpad.packed_pass import (
    LABELS,
    Arguments,
    Forward,
    backbone_of,
    pad_output,
    run_model,
    run_packed,
)
from rocm_accel.adapters.transformers.unpad.trial import Usage, Verdict, run_trial
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.routing import counts, router

OP = "unpad"
_MASK_THE_LABELS = "set the labels of the padding to -100, and that of a left-padded row's first token"
_probe = Probe(run_trial)


def report_padding(model: nn.Module, reason: str, remedy: str = "") -> None:
    router.leave(HOST, OP, f"{type(model).__name__}: {reason}", remedy)


def plan(model: nn.Module, forward: Forward, arguments: Arguments) -> PackedBatch:
    """Raises ``PaddingStays``. Reading the mask waits for the device, so it comes last."""
    obstacles.check_call(model, backbone_of(model), arguments)
    modules = list(model.modules())
    # The model's own hooks are outside its forward.
    obstacles.check_layers(modules[1:])
    verdict = _probe.behaviour(model, obstacles.tokens_of(arguments), Usage.of(modules, forward, arguments))
    if isinstance(verdict, str):
        raise PaddingStays(f"it {verdict}")
    if verdict.against:
        raise PaddingStays(*verdict.against)
    if verdict.returns_inner and torch.is_grad_enabled() and not obstacles.is_output_dropped():
        raise PaddingStays("it returns hidden states or router logits, whose gradients may be asked for")
    return _read_batch(arguments, verdict)


def _read_batch(arguments: Arguments, verdict: Verdict) -> PackedBatch:
    mask, ignored = arguments["attention_mask"], arguments.get("ignore_index", -100)
    labels = [None if arguments.get(name) is None else arguments[name] != ignored for name in LABELS]
    readback = Readback(mask != 0, arguments.get("position_ids"), *labels)
    real, positions, scored, scored_unshifted = readback.values()
    assert real is not None
    if not (real := real.astype(bool)).any():
        raise PaddingStays("the batch has no real token")
    batch = PackedBatch(real, positions, mask.device, verdict.matches_before_rows)
    if batch.length >= real.size:
        raise PaddingStays("the batch has no padding to remove")

    # The model may shift its labels or not, so a label's own position counts, and so does the one before.
    is_read = np.zeros_like(real)
    if scored is not None:
        is_read |= scored.astype(bool)
        is_read[:, :-1] |= is_read[:, 1:].copy()
    if scored_unshifted is not None:
        is_read |= scored_unshifted.astype(bool)
    if (is_read & ~batch.computed).any():
        raise PaddingStays("the prediction at a padded position is scored", _MASK_THE_LABELS)
    return batch


def run(model: nn.Module, forward: Forward, given: Arguments, batch: PackedBatch) -> Any:
    head: Any = head_of(model)
    is_packed = False

    def run_backbone(forward: Forward, arguments: Arguments) -> Any:
        nonlocal is_packed
        try:
            output = pad_output(batch, run_packed(batch, given, forward, arguments), batch.pad)
        except PaddingStays as reason:
            report_padding(model, *reason.args)
            return forward(**arguments)
        counts.counter(HOST, OP, "packed", ()).calls += 1
        is_packed = True
        return output

    def run_head(input: Tensor) -> Tensor | None:
        """The fused loss is asked first. It computes logits only for scored tokens anyway."""
        if not is_packed or input.shape[:-1] != batch.shape or input.device != batch.documents.device:
            return None
        return batch.pad(F.linear(batch.pack(input), head.weight, head.bias))

    run_all = functools.partial(run_model, model, forward, given, run_backbone)
    # A tensor of positions may give the head the tokens in another order.
    if head is None or why_not_plain(head) or isinstance(given.get("logits_to_keep"), Tensor):
        return run_all()
    return run_with_head(head, run_head, run_all)

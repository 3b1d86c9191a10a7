"""Deciding on one call of a model, and running it without its padding."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocm_accel import devices
from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.transformers import HOST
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
from rocm_accel.adapters.transformers.unpad.probe import Verdict, probe
from rocm_accel.ops.readback import Readback
from rocm_accel.routing import counts, router

OP = "unpad"
_MASK_THE_LABELS = "set the labels of the padding to -100, and that of a left-padded row's first token"
_GRADIENT_AT_PADDING = "an earlier step's loss depended on outputs at padded positions"


@dataclasses.dataclass
class History:
    """What is known about one model."""

    verdicts: dict[Hashable, Verdict] = dataclasses.field(default_factory=dict)
    #: On the device: the largest gradient at any padded output since the last call.
    padding_gradient: Tensor | None = None
    loss_reads_padding: bool = False


Histories = weakref.WeakKeyDictionary[nn.Module, History]


def report_padding(model: nn.Module, reason: str, remedy: str = "") -> None:
    router.leave(HOST, OP, f"{type(model).__name__}: {reason}", remedy)


def plan(model: nn.Module, forward: Forward, arguments: Arguments, history: History) -> PackedBatch:
    """Raises ``PaddingStays``. Reading the mask waits for the device, so it comes last."""
    obstacles.check_call(model, backbone := backbone_of(model), arguments)
    modules = list(model.modules())
    # The model's own hooks are outside its forward, and see the padded shapes.
    obstacle = obstacles.why_observed(
        [layer for layer in backbone.modules() if layer is not model and layer is not backbone]
    )
    if arguments.get("attention_mask") is None:
        obstacle = "the batch has no attention_mask"
    # A sharded model's trial gathers weights, so every rank must run it, whatever its batch and hooks.
    if obstacle and not obstacles.is_sharded(modules):
        raise PaddingStays(obstacle)
    obstacles.check_wrappers(modules)
    if (key := _kind_of_call(model, modules, arguments)) not in history.verdicts:
        history.verdicts[key] = probe(model, forward, arguments)
    verdict = history.verdicts[key]
    if obstacle or verdict.against:
        raise PaddingStays(*(obstacle,) if obstacle else verdict.against)
    return _read_batch(model, arguments, verdict, history)


def _kind_of_call(model: nn.Module, modules: Sequence[nn.Module], arguments: Arguments) -> Hashable:
    """All that a verdict depends on, and nothing that changes from batch to batch."""
    options = [
        (name, repr(value) if name.startswith("output_") or isinstance(value, (bool, str)) else None)
        for name, value in arguments.items()
        if value is not None and name != "attention_mask"
    ]
    config = [(name, value) for name, value in vars(model.config).items() if isinstance(value, (bool, str))]
    device = obstacles.tokens_of(arguments).device
    modes = model.training, next(model.parameters()).dtype, device, devices.is_autocasting(device)
    code = tuple([type(module).forward for module in modules])
    return frozenset(options), tuple(config), modes, code, router.settings_token


def _read_batch(model: nn.Module, arguments: Arguments, verdict: Verdict, history: History) -> PackedBatch:
    mask, ignored = arguments["attention_mask"], arguments.get("ignore_index", -100)
    labels = [None if arguments.get(name) is None else arguments[name] != ignored for name in LABELS]
    gradient, history.padding_gradient = history.padding_gradient, None
    had_gradient = None if gradient is None else gradient.to(mask.device) > 0
    readback = Readback(mask != 0, arguments.get("position_ids"), had_gradient, *labels)
    real, positions, read_padding, scored, scored_unshifted = readback.values()

    if read_padding:
        history.loss_reads_padding = True
        message = (
            f"rocm_accel: {_GRADIENT_AT_PADDING}, which unpad=True changes. The padding stays from now on."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if history.loss_reads_padding:
        raise PaddingStays(_GRADIENT_AT_PADDING, "mask the padding in the loss")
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


def run(model: nn.Module, forward: Forward, given: Arguments, batch: PackedBatch, history: History) -> Any:
    def pad(packed: Tensor, fill: Tensor | None = None) -> Tensor:
        padded = batch.pad(packed, fill)
        if padded.requires_grad:
            padded.register_hook(functools.partial(_note_gradient, history, batch.is_padding()))
        return padded

    with contextlib.ExitStack() as undo:

        def run_backbone(forward: Forward, arguments: Arguments) -> Any:
            try:
                output = pad_output(batch, run_packed(batch, given, forward, arguments), pad)
            except PaddingStays as reason:
                report_padding(model, *reason.args)
                return forward(**arguments)
            counts.counter(HOST, OP, "packed", ()).calls += 1
            undo.enter_context(_packing_head(model, batch, pad))
            return output

        return run_model(model, forward, given, run_backbone)


def _note_gradient(history: History, is_padding: Tensor, grad: Tensor | None) -> None:
    """A loss of the caller's own is out of our sight, but its gradient shows whether it read the padding."""
    if grad is not None:
        sizes = torch.linalg.vector_norm(grad.detach().reshape(len(is_padding), -1), torch.inf, dim=1)
        # An overflow under loss scaling puts NaN everywhere, and says nothing about the loss.
        largest = sizes.nan_to_num(0, 0).mul(is_padding).max().float()
        earlier = history.padding_gradient
        history.padding_gradient = largest if earlier is None else torch.maximum(earlier, largest)


@contextlib.contextmanager
def _packing_head(model: Any, batch: PackedBatch, pad: Forward) -> Iterator[None]:
    """Where the fused loss has taken the head over, it computes logits only for scored tokens anyway."""
    head, thread = None, threading.get_ident()
    with contextlib.suppress(AttributeError, NotImplementedError):
        head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or not _is_plain(head):
        yield
        return

    def forward(input: Tensor) -> Tensor:
        is_the_batch = input.shape[:-1] == batch.shape and input.device == batch.documents.device
        if not is_the_batch or threading.get_ident() != thread:
            return F.linear(input, head.weight, head.bias)
        return pad(F.linear(batch.pack(input), head.weight, head.bias), head.bias)

    vars(head)["forward"] = forward
    try:
        yield
    finally:
        vars(head).pop("forward", None)


def _is_plain(head: nn.Linear) -> bool:
    is_linear = type(head).forward is nn.Linear.forward and owner_of(head.forward) == "torch"
    return is_linear and "forward" not in vars(head)

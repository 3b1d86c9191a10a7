"""Patching every model's forward, so that it runs without its padding wherever that changes no result."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.guards import count_trace
from rocm_accel.adapters.patching import Method, Patches, Slot
from rocm_accel.adapters.probing.probe import Probe
from rocm_accel.adapters.signature import Arguments, positional_names
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.head import head_of, run_with_head, why_not_plain
from rocm_accel.adapters.transformers.unpad import obstacles, packed_pass
from rocm_accel.adapters.transformers.unpad.packed_batch import PackedBatch, PaddingStays
from rocm_accel.adapters.transformers.unpad.packed_pass import current_pass, pad_output
from rocm_accel.adapters.transformers.unpad.trial import Usage, pools_last_token, run_trial
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.routing import counts, router

_probe = Probe(run_trial)


def patch_core(modeling_utils: ModuleType, patches: Patches) -> None:
    patches.wrap(Slot(Cache, "update"), packed_pass.keeping_padded_shapes)
    if (slot := Slot(Cache, "update_conv_state")).get():
        patches.wrap(slot, packed_pass.keeping_each_rows_inputs)


def patch_model(module: ModuleType, patches: Patches) -> None:
    for model_class in list(vars(module).values()):
        if not isinstance(model_class, type) or not issubclass(model_class, PreTrainedModel):
            continue
        # Classification heads inherit their forward from classes that all models share.
        owner = next(base for base in model_class.__mro__ if "forward" in vars(base))
        forward = vars(owner)["forward"]
        is_hosts = inspect.isfunction(forward) and owner_of(inspect.unwrap(forward)) == HOST
        if is_hosts and not patches.has_wrapped(slot := Slot(owner, "forward")):
            patches.wrap(slot, functools.partial(_unpadding, patches))


def _unpadding(patches: Patches, original: Method) -> Method:
    names = positional_names(original)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not patches.active:
            return original(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            count_trace(HOST, "unpad", type(self).__name__)
            return original(self, *args, **kwargs)
        if (runners := current_pass.get()) is not None and id(self) not in runners:
            return original(self, *args, **kwargs)
        bound, arguments = functools.partial(original, self), dict(zip(names, args, strict=False), **kwargs)
        with packed_pass.setting(current_pass, {}):
            # A call with too many or repeated arguments is left for the host to reject.
            if len(arguments) == len(args) + len(kwargs):
                if runners:
                    return runners[id(self)](bound, arguments)
                try:
                    batch = _plan(self, original, arguments)
                except PaddingStays as reason:
                    _report(self, *reason.args)
                else:
                    return _run(self, bound, arguments, batch)
            return original(self, *args, **kwargs)

    return forward


def _report(model: nn.Module, reason: str, remedy: str = "") -> None:
    router.leave(HOST, "unpad", f"{type(model).__name__}: {reason}", remedy)


def _plan(model: Any, forward: Method, arguments: Arguments) -> PackedBatch:
    """Pack the batch, or raise ``PaddingStays``. Reading the mask waits for the device, so it comes last."""
    if pools := pools_last_token(forward):
        # Each belongs to a whole row.
        arguments = {name: value for name, value in arguments.items() if name != "labels"}
    tokens, modules = obstacles.checked_tokens(model, arguments), list(model.modules())
    # The model's own hooks are outside its forward.
    obstacles.check_layers(modules[1:])
    verdict = _probe.behaviour(model, tokens, Usage.of(modules, forward, arguments))
    if isinstance(verdict, str):
        raise PaddingStays(f"it {verdict}")
    if verdict.against:
        raise PaddingStays(*verdict.against)
    if verdict.returns_inner and torch.is_grad_enabled() and not obstacles.is_output_dropped():
        raise PaddingStays("it returns hidden states or router logits, whose gradients may be asked for")

    mask, ignored = arguments["attention_mask"], arguments.get("ignore_index", -100)
    labels = [None if x is None else x != ignored for x in obstacles.labels_of(arguments, tokens)]
    may_pool = tokens != model.config.get_text_config().pad_token_id if pools else None
    values: Any = Readback(mask != 0, arguments.get("position_ids"), may_pool, *labels).values()
    real, positions, poolable, scored, scored_unshifted = values
    if not (real := real.astype(bool)).any():
        raise PaddingStays("the batch has no real token")
    if verdict.against_left_padding and (real[:, 1:] > real[:, :-1]).any():
        raise PaddingStays(verdict.against_left_padding, "pad on the right")
    batch = PackedBatch(real, positions, mask.device, verdict.matches_before_rows, verdict.is_hybrid)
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
        remedy = "set the labels of the padding to -100, and that of a left-padded row's first token"
        raise PaddingStays("the labels include a prediction from a padded position", remedy)
    if (
        poolable is not None
        and not real[np.arange(len(real)), (poolable * np.arange(real.shape[1])).argmax(1)].all()
    ):
        raise PaddingStays("its head pools a padded position", "pad with the config's pad_token_id")
    return batch


def _run(model: nn.Module, forward: Method, given: Arguments, batch: PackedBatch) -> Any:
    head = head_of(model)
    is_packed = False

    def run_backbone(forward: Method, arguments: Arguments) -> Any:
        nonlocal is_packed
        try:
            output = pad_output(batch, packed_pass.run_packed(batch, given, forward, arguments), batch.pad)
        except PaddingStays as reason:
            _report(model, *reason.args)
            return forward(**arguments)
        counts.counter(HOST, "unpad", "packed", ()).calls += 1
        is_packed = True
        return output

    def run_head(layer: nn.Linear, input: Tensor) -> Tensor | None:
        """Compute logits for the packed tokens only. The fused loss goes first where it applies."""
        if not is_packed or input.shape[:-1] != batch.shape or input.device != batch.documents.device:
            return None
        return batch.pad(F.linear(batch.pack(input), layer.weight, layer.bias))

    run_all = functools.partial(packed_pass.run_model, model, forward, given, run_backbone)
    # A tensor of positions may give the head the tokens in another order.
    if head is None or why_not_plain(head) or isinstance(given.get("logits_to_keep"), Tensor):
        return run_all()
    if head.is_partitioned() or not isinstance(head.layer, nn.Linear):
        return run_all()
    return run_with_head(head, functools.partial(run_head, head.layer), run_all)

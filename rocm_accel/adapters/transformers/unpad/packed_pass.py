"""One forward pass of a model, in which its backbone runs on the packed row.

The head, the loss and the caller get the padded shapes back, so none of them has to be understood.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from rocm_accel.adapters.patching import Method
from rocm_accel.adapters.signature import Arguments
from rocm_accel.adapters.transformers.attention.mask_builder import unpadded_mask
from rocm_accel.adapters.transformers.unpad.packed_batch import PackedBatch, PaddingStays

_T = TypeVar("_T")
#: A runner is given the backbone's own forward and its arguments, and returns the backbone's output.
BackboneRunner = Callable[[Method, Arguments], Any]

PER_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
LABELS = ("labels", "shift_labels")
#: These options belong to the head, though some models hand them on to the backbone.
HEAD_OPTIONS = (*LABELS, "num_items_in_batch", "logits_to_keep")

#: Inside a model's forward, this maps the id of its backbone to a runner, until that has been called.
current_pass: ContextVar[dict[int, BackboneRunner] | None] = ContextVar("current_pass", default=None)
_current_batch: ContextVar[PackedBatch | None] = ContextVar("current_batch", default=None)


@contextlib.contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def backbone_of(model: nn.Module) -> nn.Module:
    inner = [child for child in model.children() if isinstance(child, PreTrainedModel)]
    return backbone_of(inner[0]) if len(inner) == 1 else model


def run_model(model: nn.Module, forward: Method, arguments: Arguments, run_backbone: BackboneRunner) -> Any:
    if (backbone := backbone_of(model)) is model:
        with setting(current_pass, {}):
            return run_backbone(forward, arguments)
    with setting(current_pass, {id(backbone): run_backbone}):
        return forward(**arguments)


def run_packed(batch: PackedBatch, given: Arguments, forward: Method, arguments: Arguments) -> Any:
    """Run the backbone on the packed row. ``batch`` describes ``given``, the whole model's arguments."""
    packed = dict(arguments)
    for name, value in arguments.items():
        if name in ("attention_mask", "position_ids"):
            if value is not given.get(name):
                raise PaddingStays(f"it changes {name} before it calls its base model")
        elif name in PER_TOKEN_INPUTS and isinstance(value, Tensor) and value.shape[:2] == batch.shape:
            packed[name] = batch.pack(value)
        elif name not in HEAD_OPTIONS and not is_plain_option(value):
            raise PaddingStays(f"it passes {name} to its base model, and that cannot be packed")
    packed |= batch.describe(given["attention_mask"].dtype)
    with setting(_current_batch, batch), setting(unpadded_mask, batch.make_mask):
        return forward(**packed)


def is_plain_option(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(is_plain_option, value))
    return value is None or isinstance(value, (int, float, str, torch.dtype))


def map_output(function: Callable[[Any], Any], output: Any) -> Any:
    if isinstance(output, Mapping):
        return type(output)(**{name: map_output(function, item) for name, item in output.items()})
    if isinstance(output, (tuple, list)):
        return type(output)(map_output(function, item) for item in output)
    return output if output is None or isinstance(output, Cache) else function(output)


def pad_output(batch: PackedBatch, output: Any, pad: Callable[[Tensor], Tensor]) -> Any:
    """Give the backbone's output the padded shapes. ``pad`` is ``batch.pad``, or a wrapper of it."""

    @functools.cache
    def restore(value: Any) -> Tensor:
        shape = tuple(value.shape) if isinstance(value, Tensor) else ()
        if shape[:2] == (1, batch.length):
            return pad(value)
        if shape[:1] == (batch.length,):
            # Routers flatten the batch.
            return pad(value[None]).flatten(0, 1)
        raise PaddingStays("its base model returns something that is not one value for each token")

    return map_output(restore, output)


def keeping_padded_shapes(original: Method) -> Method:
    """Wrap ``Cache.update``. The cache gets the padded shapes, so that generation can go on from it."""

    def update(self: Cache, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        states = [key_states, value_states]
        if torch.compiler.is_compiling() or (batch := _current_batch.get()) is None:
            return original(self, *states, *args, **kwargs)
        if any(x.ndim != 4 or (x.shape[0], x.shape[2]) != (1, batch.length) for x in states):
            raise PaddingStays("it caches something other than a key and a value for each token")
        gradients: tuple[list[Tensor], ...] = [], []
        padded = (batch.pad(x.transpose(1, 2), own) for x, own in zip(states, gradients, strict=True))
        cached = original(self, *(x.transpose(1, 2) for x in padded), *args, **kwargs)
        for at in range(2):
            # The gradient passes through the cached tensor, as in the host, where a caller may ask for it.
            if states[at].requires_grad:
                (rows := cached[at].transpose(1, 2)).register_hook(gradients[at].append)
                states[at] = batch.pack(rows).transpose(1, 2)
        return tuple(states)

    return update


def keeping_each_rows_inputs(original: Method) -> Method:
    """Wrap ``Cache.update_conv_state`` in the same way. The host's convolutions get zeros for the padding."""

    def update_conv_state(self: Cache, conv_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (batch := _current_batch.get()) is None:
            return original(self, conv_states, *args, **kwargs)
        if conv_states.ndim != 3 or conv_states.shape[::2] != (1, batch.length):
            raise PaddingStays("it caches something other than a convolution's input for each token")
        padded = batch.pad(conv_states.mT).masked_fill(batch.is_padding[..., None].bool(), 0)
        original(self, padded.mT, *args, **kwargs)
        return conv_states

    return update_conv_state

"""What keeps the padding in place, as far as can be told without running the model."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.forwards import FSDP, FUSED_HEAD, framework_hooking, has_own_forward, place_of
from rocm_accel.adapters.probing.hooks import hooks_of, is_intercepted
from rocm_accel.adapters.probing.reflection import module_of
from rocm_accel.adapters.signature import Arguments, positional_names
from rocm_accel.adapters.transformers.known_model import CHECKPOINTS, is_hosts_hook
from rocm_accel.adapters.transformers.unpad import packed_pass
from rocm_accel.adapters.transformers.unpad.packed_batch import PaddingStays
from rocm_accel.adapters.transformers.unpad.packed_pass import HEAD_OPTIONS, LABELS, PER_TOKEN_INPUTS
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices

#: Hooks from these modules read no activation: they gather weights, or note which module is running.
_HARMLESS = (FSDP, "torch.utils.module_tracker")
#: These stand between a trainer and its model, and pass the output along unread.
_GO_BETWEENS = ("torch.", "peft.", "accelerate.", "rocm_accel.", "contextlib")


def checked_tokens(model: nn.Module, arguments: Arguments) -> Tensor:
    """Return the call's ``input_ids`` or ``inputs_embeds``, unless the call must keep its padding."""
    if arguments.get("attention_mask") is None:
        raise PaddingStays("the batch has no attention_mask")
    name, axes = ("inputs_embeds", 3) if arguments.get("input_ids") is None else ("input_ids", 2)
    if not isinstance(tokens := arguments.get(name), Tensor) or tokens.ndim != axes:
        raise PaddingStays("its input is not a batch of token sequences")
    if reason := router.why_unrouted(tokens.device) or why_intercepted((tokens,)):
        raise PaddingStays(str(reason))
    if devices.is_capturing(tokens.device):
        raise PaddingStays("lengths cannot be read during graph capture")
    _check_callers(model)
    if getattr(model.config, "is_encoder_decoder", False):
        raise PaddingStays("it has an encoder and a decoder")
    if router.settings().leaves_alone("attention"):
        raise PaddingStays("attention is left to the host", 'leave out attention="host"')
    if arguments.get("past_key_values") is not None:
        raise PaddingStays("it was given past_key_values")
    for name, value in arguments.items():
        if name in (*PER_TOKEN_INPUTS, *LABELS, "attention_mask") and value is not None:
            if not _has_one_for_each_token(name, value, tokens):
                raise PaddingStays(f"its {name} is not a plain tensor with one entry for each token")
        elif name not in HEAD_OPTIONS and not packed_pass.is_plain_option(value):
            raise PaddingStays(f"it was given {name}, which cannot be packed")
    if "position_ids" not in positional_names(type(packed_pass.backbone_of(model)).forward):
        raise PaddingStays("it takes no position_ids")
    return tokens


def _has_one_for_each_token(name: str, value: Any, tokens: Tensor) -> bool:
    if not isinstance(value, Tensor) or why_intercepted((value,)) or value.device != tokens.device:
        return False
    if name != "attention_mask" and value.is_floating_point() != (name == "inputs_embeds"):
        return False
    is_shared_row = name == "position_ids" and value.shape == (1, tokens.shape[1])
    return value is tokens or value.shape == tokens.shape[:2] or is_shared_row


def _check_callers(model: nn.Module) -> None:
    """Another library's forward, or ``generate``, may read padded positions where we cannot see it."""
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code.co_varnames[:1] != ("self",) or not ("forward" in code.co_name or code.co_name == "generate"):
            continue
        if isinstance(caller := frame.f_locals.get("self"), PreTrainedModel):
            if code.co_name == "generate":
                raise PaddingStays("it is generating")
            if caller is not model and not _is_fused_head(frame):
                raise PaddingStays(f"it is called by {type(caller).__name__}.forward, which is custom code")


def _is_fused_head(frame: FrameType) -> bool:
    """TRL's head reads the backbone's output only where the next token has a label."""
    return place_of(frame.f_globals, frame.f_code) == FUSED_HEAD and bool(frame.f_locals.get("fused_lm_head"))


def labels_of(arguments: Arguments, tokens: Tensor) -> list[Tensor | None]:
    """Give the call's ``LABELS``, or those that TRL's head holds back while it calls the backbone."""
    heads = (frame.f_locals for frame, _ in traceback.walk_stack(None) if _is_fused_head(frame))
    labels = list(map(next(heads, arguments).get, LABELS))
    if not all(x is None or _has_one_for_each_token("labels", x, tokens) for x in labels):
        raise PaddingStays("its labels are not a plain tensor with one entry for each token")
    return labels


def is_output_dropped() -> bool:
    """Tell whether nobody sees the output but TRL's head, or ``Trainer``, which keeps only the loss."""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "")
        if _is_fused_head(frame):
            return True
        if (package, frame.f_code.co_name) == ("transformers.trainer", "compute_loss"):
            return not (frame.f_locals["return_outputs"] or frame.f_locals["self"].compute_loss_func)
        is_hooked = package == nn.Module.__module__ and _has_foreign_hook(frame.f_locals["self"])
        if is_hooked or not package.startswith(_GO_BETWEENS):
            break
    return False


def _has_foreign_hook(module: nn.Module) -> bool:
    return not all(is_hosts_hook(hook) or module_of(hook).startswith(_HARMLESS) for hook in hooks_of(module))


def check_layers(layers: Sequence[nn.Module]) -> None:
    """Nobody's code may see the packed shapes, or read the padding before the model has returned."""
    for layer in layers:
        package, name = type(layer).__module__, type(layer).__name__
        if package.startswith("torch._dynamo") or getattr(layer, "_compiled_call_impl", None):
            raise PaddingStays("its layers are compiled, and every batch would have another length")
        if package == "torch.distributed.fsdp.fully_sharded_data_parallel":
            raise PaddingStays("FSDP1 has flattened its weights", "use FSDP2 (fully_shard)")
        for function in filter(None, map(vars(layer).get, CHECKPOINTS)):
            if owner_of(getattr(function, "func", function)) not in ("torch", "transformers", "rocm_accel"):
                raise PaddingStays(f"the checkpoint function of a {name} would see the packed shapes")
        if not is_intercepted(layer):
            continue
        if _has_foreign_hook(layer):
            if framework := framework_hooking(layer):
                raise PaddingStays(f"{framework} hooks its layers")
            raise PaddingStays(f"a hook on {name} would see the packed shapes")
        # transformers 4.57 collects outputs by replacing a forward, and leaves the class's own behind.
        if not has_own_forward(layer):
            raise PaddingStays(f"the replaced forward of a {name} would see the packed shapes")

"""What keeps a model's steps with the host, as far as can be told without running one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rocm_accel.adapters.forwards import framework_hooking, has_own_forward
from rocm_accel.adapters.probing.hooks import hooks_of, is_intercepted
from rocm_accel.adapters.transformers.known_model import is_hosts_hook
from rocm_accel.ops.decode.call import NotReplayed

#: These take no position from the length of their keys either, though transformers does not say so.
_READ_BY_US = ("falcon_h1", "falcon_mamba", "mamba", "zamba", "zamba2")


def check_loop(model: Any, arguments: dict[str, Any]) -> None:
    """``arguments`` are those of the sampling loop."""
    config = arguments["generation_config"]
    if not isinstance(model, PreTrainedModel):
        raise NotReplayed("it is no model of transformers")
    if model.config.is_encoder_decoder:
        raise NotReplayed("it has an encoder and a decoder")
    if config.is_assistant:
        raise NotReplayed("it is the assistant in assisted decoding")
    if arguments.get("synced_gpus"):
        raise NotReplayed("it generates in step with other GPUs (synced_gpus)")
    if config.output_attentions or model.config.output_attentions:
        raise NotReplayed("it returns attention weights, whose shape changes with every step")
    if not arguments.get("use_cache"):
        raise NotReplayed("it generates without a cache", "pass use_cache=True")


def check_tensor(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) and type(tensor).__name__ != "Params4bit":
        raise NotReplayed(f"it holds a {type(tensor).__name__}, as a quantised or sharded model does")
    if tensor.layout is not torch.strided:
        raise NotReplayed("it holds a sparse tensor")


def _takes_fixed_cache(model: Any) -> bool:
    """With either flag transformers declares that the model takes no position from the length of its keys."""
    is_declared = model._can_compile_fullgraph or model._supports_attention_backend
    return is_declared or model.config.model_type in _READ_BY_US


def check_model(modules: Sequence[nn.Module], tensors: Sequence[Tensor], device: torch.device) -> None:
    """The first of ``modules`` is the model."""
    if any(tensor.device != device for tensor in tensors):
        raise NotReplayed("its tensors are on several devices")
    if not any(_takes_fixed_cache(module) for module in modules if isinstance(module, PreTrainedModel)):
        raise NotReplayed("transformers does not say that it can use a cache of fixed size")
    if "__call__" in vars(modules[0]):
        raise NotReplayed("its __call__ has been replaced")
    for module in filter(is_intercepted, modules):
        name = type(module).__name__
        if framework := framework_hooking(module):
            raise NotReplayed(f"{framework} hooks its layers")
        if not all(map(is_hosts_hook, hooks_of(module))):
            raise NotReplayed(f"a replay would skip a hook on {name}")
        if vars(module).get("_compiled_call_impl") or not has_own_forward(module, may_be_wrapped=True):
            raise NotReplayed(f"a replay would skip the compiled or replaced forward of {name}")

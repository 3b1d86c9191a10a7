"""Reading one of PEFT's LoRA layers: which adapter a call runs, and whether all its parts are known code."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocm_accel.adapters.forwards import (
    FOUR_BIT_LORA,
    class_name,
    framework_hooking,
    is_four_bit,
    is_lora_linear,
    is_only_aligned,
)
from rocm_accel.adapters.patching import without_replacements
from rocm_accel.adapters.peft import HOST
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.hooks import ZERO_3, is_intercepted
from rocm_accel.adapters.probing.observation import Observation, Unrecognized, Values, isolated
from rocm_accel.adapters.probing.probe import NotStock, NotTheOp, Probe, Require
from rocm_accel.adapters.probing.reflection import ABSENT, module_of
from rocm_accel.ops.lora.call import LoraCall, LoraForm
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices
from rocm_accel.system.torch_internals import MODULE_CHILDREN, MODULE_PARAMETERS

#: The ``forward`` calls these, and we do not.
_HELPERS = ("_check_forward_args", "_cast_input_dtype")
_WIDTH, _RANK, _SCALE = 32, 4, 0.75


class _Parts(NamedTuple):
    adapter: str
    base: Any
    a: Any
    b: Any
    dropout: Any


def read_call(layer: Any, x: Tensor) -> LoraCall | str:
    """Gives what the layer would add to its base layer's result, or else a reason that follows its name."""
    if isinstance(parts := _parts_of(layer), str):
        return parts
    _, base, lora_a, lora_b, dropper = parts
    # This comes before any weight is read, which under ZeRO-3 is a collective that other ranks may not make.
    if is_intercepted(lora_a) and (framework := framework_hooking(lora_a)):
        return NotTheOp(f"is not fused, because {framework} hooks its layers")
    if not isinstance(a := _tensor_of(lora_a, "weight"), Tensor) or a.ndim != 2:
        return "has a lora_A that is no linear layer"
    casts = vars(layer).get("cast_input_dtype_enabled")
    usage = a.dtype, casts, id(base), id(lora_a), id(lora_b), id(dropper)
    if isinstance(form := _probe.behaviour(layer, x, usage), str):
        return form
    b, bias, scale = _tensor_of(lora_b, "weight"), _tensor_of(lora_b, "bias"), layer.scaling[parts.adapter]
    dropout = dropper.p if type(dropper) is nn.Dropout and dropper.training else 0.0
    if not isinstance(scale, (int, float)) or not math.isfinite(scale) or dropout == 1:
        return NotTheOp("has a tensor or an infinity as its scaling, or drops everything")
    weight = _tensor_of(base, "weight") if type(base) is nn.Linear else None
    if reason := why_intercepted((x, a, b, bias, weight, _tensor_of(base, "bias"))):
        return f"cannot be routed: {reason}"
    outputs = base.out_features if weight is None else weight.shape[0]
    if not _fit_together(x, a, b, bias, outputs) or (weight is not None and weight.device != x.device):
        return "has weights that do not fit its input or each other, in shape, dtype or device"
    return LoraCall(x, a, b, bias, None, float(scale), float(dropout), form)


def _tensor_of(module: nn.Module, name: str) -> Any:
    """A step reads thousands of these, and a module is slow to look its parameters up."""
    table = module.__dict__[MODULE_PARAMETERS]
    return table[name] if name in table else getattr(module, name, None)


def _parts_of(layer: Any) -> _Parts | str:
    if not is_lora_linear(layer):
        return NotTheOp("is no linear layer on plain or 4-bit weights")
    if layer.disable_adapters:
        return NotTheOp("has its adapters disabled")
    if layer.merged:
        return NotTheOp("is merged")
    children = vars(layer)[MODULE_CHILDREN]
    a, b, dropout = (vars(children[table])[MODULE_CHILDREN] for table in ("lora_A", "lora_B", "lora_dropout"))
    names = [name for name in layer.active_adapters if name in a]
    if len(names) != 1:
        return NotTheOp("has several active adapters" if names else "has no active adapter")
    if variant := layer.lora_variant.get(name := names[0]):
        return NotTheOp(f"runs a variant of LoRA, {type(variant).__name__}")
    return _Parts(name, children["base_layer"], a[name], b[name], dropout[name])


def _fit_together(x: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, outputs: int) -> bool:
    if x.is_nested or not x.layout is a.layout is b.layout is torch.strided:
        return False
    (rank, inputs), device = a.shape, x.device
    if bias is not None and (bias.shape, bias.dtype, bias.device) != ((outputs,), a.dtype, device):
        return False
    return (x.shape[-1:], a.device, b.shape, b.dtype, b.device) == (
        (inputs,),
        device,
        (outputs, rank),
        a.dtype,
        device,
    )


class _LayerDefinition(Definition):
    """The parts hold weights, which every call reads anew. The base layer is still called."""

    def __init__(self, layer: nn.Module, forward: Callable[..., Any], parts: _Parts) -> None:
        super().__init__((HOST,), forward)
        self._add_attributes(type(layer), _HELPERS)
        own = self._watch_module(layer, is_called=False)
        for name in _HELPERS:
            value = vars(layer).get(name, ABSENT)
            own.attributes.append((name, value if value is ABSENT else weakref.ref(value)))
            if value is not ABSENT:
                self._note_obstacle(f"its {name} has been replaced")
        for part in (parts.a, parts.b, parts.dropout):
            self._add_module(part)
        base = parts.base
        self._watch_member(type(base), "forward")
        if self._watch_module(base, is_called=True).is_intercepted and not is_only_aligned(base):
            self._note_obstacle("its base layer has a hook, or a forward of its own")


def _recognise(layer: Any, x: Tensor, usage: Any, require: Require) -> LoraForm:
    parts: Any = _parts_of(layer)
    forward = without_replacements(type(layer).forward)
    try:
        require(_LayerDefinition(layer, forward, parts))
    except NotStock:
        if module_of(F.linear).startswith(ZERO_3):
            raise Unrecognized("is not fused, because DeepSpeed ZeRO-3 has replaced torch's linear") from None
        raise
    is_quantised = class_name(layer) == FOUR_BIT_LORA
    if not (is_four_bit(parts.base) if is_quantised else type(parts.base) is nn.Linear):
        raise Unrecognized(f"adapts a {type(parts.base).__name__}, not a plain or a 4-bit linear layer")
    is_dropout = type(parts.dropout) is nn.Dropout and not parts.dropout.inplace
    if not (is_dropout or type(parts.dropout) is nn.Identity) or parts.a.bias is not None:
        raise Unrecognized("has another dropout than torch's, or a bias in lora_A")
    if not type(parts.a) is type(parts.b) is nn.Linear:
        raise Unrecognized("has a lora_A or a lora_B that is no plain linear layer")
    return _observed_form(layer, forward, parts, x, is_quantised)


def _observed_form(layer: Any, forward: Any, parts: _Parts, like: Tensor, is_quantised: bool) -> LoraForm:
    """Runs PEFT's code on parts of our own, which also shows the dtypes that it gives them."""
    values, dtype, seen = Values(like.device), parts.a.weight.dtype, {}
    weight = values.normal(_WIDTH, _WIDTH).to(like.dtype)
    a, b = values.normal(_RANK, _WIDTH).to(dtype), values.normal(_WIDTH, _RANK).to(dtype)

    def base(x: Tensor) -> Tensor:
        # bitsandbytes returns its input's dtype, also under autocast.
        seen["result"] = result = F.linear(x, weight).to(x.dtype) if is_quantised else F.linear(x, weight)
        return result

    def dropout(x: Tensor) -> Tensor:
        seen["dropped"] = x
        return x.flip(-1)

    def formula(x: Tensor) -> Tensor:
        low = F.linear(x.to(seen["dropped"].dtype).flip(-1), a)
        return (base(x) + _SCALE * F.linear(low, b)).to(seen["result"].dtype)

    members: dict[str, Any] = {"lora_A": _linear(a), "lora_B": _linear(b), "lora_dropout": dropout}
    members = {name: {parts.adapter: part} for name, part in (members | {"scaling": _SCALE}).items()}
    run = functools.partial(isolated, forward, layer, members | {"base_layer": base})
    is_cast = devices.is_autocasting(like.device) and dtype is not torch.float64
    precision = torch.get_autocast_dtype(like.device.type) if is_cast else dtype
    observation = Observation(run, values.normal(4, _WIDTH).to(like.dtype))
    observation.eps = max(observation.eps, torch.finfo(precision).eps)
    if "dropped" not in seen or not observation.is_matched_by(formula):
        raise Unrecognized("does not compute LoRA as we know it, in these dtypes")
    return LoraForm(precision, seen["result"].dtype, seen["dropped"].dtype)


def _linear(weight: Tensor) -> Any:
    call = staticmethod(functools.partial(F.linear, weight=weight))
    return type("Linear", (SimpleNamespace,), {"__call__": call})(weight=weight)


_probe = Probe(_recognise)

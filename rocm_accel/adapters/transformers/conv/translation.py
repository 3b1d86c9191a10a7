"""From the arguments of transformers' ``causal_conv1d_fn`` and ``causal_conv1d_update`` to a neutral call."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.guards import is_compiling, route_to_host
from rocm_accel.adapters.patching import Method
from rocm_accel.adapters.probing.layer_tables import DefinitionWithTables
from rocm_accel.adapters.probing.observation import Unrecognized, Values, without_surprises
from rocm_accel.adapters.probing.probe import Probe, Require
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES
from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.adapters.transformers.conv import mixers
from rocm_accel.adapters.transformers.conv.documents import forget_at_new_pass, is_stated
from rocm_accel.adapters.transformers.functions import implementation_of
from rocm_accel.ops.conv.call import ACTIVATIONS, ConvCall, ConvForm, comparable
from rocm_accel.ops.conv.reference import reference_conv
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.running.runner import Runner

_runner = Runner(HOST, "conv", ConvCall)
_TENSORS = ("hidden_states", "weight", "bias", "conv_state")
_NOT_KEPT_APART = "was given boundaries that we cannot read or match to its input, so documents may mix"
_PROBED_LENGTH, _PROBED_CHANNELS = 12, 3


class _Usage(NamedTuple):
    taps: int
    has_bias: bool
    state_length: int
    #: These are the function's named arguments that are no tensors.
    options: tuple[tuple[str, Any], ...]


class Convolution:
    """One of the two functions. Its further keywords are the whole layer's, and its reference reads none."""

    def __init__(self, function: Method) -> None:
        self._reference, self._cell = inspect.unwrap(function), implementation_of(function)
        self._mixer = mixers.Mixer(function, mixers.CONVOLUTION)
        parameters = inspect.signature(function).parameters.values()
        self._names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._options = [name for name in self._names if name not in _TENSORS]
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self._folder = function.__module__.rpartition(".")[0]
        self._probe = Probe(self._recognise)

    def around(self, host: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_stated(kwargs) or mixers.layer.observer:
            return self._with_documents(host, args, kwargs)
        if mixers.layer.documents is not None:
            mixers.layer.documents = None
        result = None if is_compiling(HOST, "conv") else self._route(args, kwargs, None)
        return host(*args, **kwargs) if result is None else result

    @torch.compiler.disable
    def _with_documents(self, host: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        weight: Any = dict(zip(self._names, args, strict=False), **kwargs).get("weight")
        is_routed = isinstance(weight, Tensor) and not router.why_unrouted(weight.device)
        if is_routed and not why_intercepted((weight,)):
            forget_at_new_pass(kwargs, weight)
        documents = mixers.layer.documents = self._mixer.documents_of(args, kwargs)
        if is_routed and documents is None and is_stated(kwargs):
            router.leave(HOST, "conv", f"{self._name} {_NOT_KEPT_APART}")
        elif (result := self._route(args, kwargs, documents and documents.numbers)) is not None:
            return result
        return self._mixer.run(documents, host, args, kwargs) if documents else host(*args, **kwargs)

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any], documents: Any) -> Tensor | None:
        """Gives None after counting why the call is the host's."""
        given = dict(zip(self._names, args, strict=False), **kwargs)
        x, weight, bias, state = tensors = [given.get(name) for name in _TENSORS]
        if x is None or weight is None or len(given) != len(args) + len(kwargs):
            return self._decline("was called with arguments that do not fit its signature")
        if route_to_host(HOST, "conv", tensors):
            return None
        if self._cell and (chosen := self._cell.cell_contents) is not self._reference:
            router.leave(HOST, "conv", f"{self._name} runs the kernel of {owner_of(chosen)}")
            return None
        call = ConvCall(x, weight, bias, documents, state, ConvForm())
        if call.misfit() or not _are_alike(call):
            return self._decline("was given tensors that differ in size, dtype or device")
        if documents is not None:
            leak_check.in_packed_convolution(self._folder, documents)
        elif state is None:
            leak_check.in_convolution(self._folder, x)
        elif call.needs_gradients() or not _may_write(state):
            router.leave(HOST, "conv", f"{self._name} updates its cache outside torch.no_grad()")
            return None
        options = tuple([(name, given[name]) for name in self._options if name in given])
        if not all(type(value) in (type(None), int, str) for _, value in options):
            return self._decline("was given an option that is not known to be harmless")
        usage = _Usage(weight.shape[1], bias is not None, 0 if state is None else state.shape[2], options)
        if isinstance(form := self._probe.behaviour(self._reference, x, usage), str):
            return self._decline(form)
        return _runner.run((x, weight, bias, comparable(documents, form), state, form))

    def _recognise(self, function: Method, x: Tensor, usage: _Usage, require: Require) -> ConvForm:
        """It runs on the CPU, since a GPU's library may take seconds to prepare for a new shape."""
        options, normal = dict(usage.options), Values(torch.device("cpu")).normal
        require(DefinitionWithTables(HOST_PACKAGES, function, None, *options.values()))
        dilation, channels = options.get("dilation", 1), _PROBED_CHANNELS
        if type(dilation) is not int or dilation < 1:
            raise Unrecognized(f"was given a dilation of {dilation!r}")
        length = 1 if usage.state_length else _PROBED_LENGTH * dilation
        # A clamp shows only on large values.
        values = normal(2, channels, length) * torch.tensor([0.1, 1, 1000], device="cpu")[:, None]
        weight, bias = normal(channels, usage.taps), normal(channels) if usage.has_bias else None
        state = normal(2, channels, usage.state_length) if usage.state_length else None
        their_state = {} if state is None else {"conv_state": state.clone()}
        with without_surprises():
            expected = function(hidden_states=values, weight=weight, bias=bias, **their_state, **options)
        for form in (ConvForm(activation, dilation) for activation in ACTIVATIONS):
            ours = None if state is None else state.clone()
            result = reference_conv(ConvCall(values, weight, bias, None, ours, form))
            is_same = result.shape == expected.shape and torch.allclose(result, expected)
            if is_same and (ours is None or torch.equal(ours, their_state["conv_state"])):
                return form
        raise Unrecognized("is not a causal convolution with SiLU or with no activation")

    def _decline(self, what: str) -> Tensor | None:
        router.leave_or_raise(HOST, "conv", f"{self._name} {what}")
        return None


def _are_alike(call: ConvCall) -> bool:
    x, weight, bias, _, state, _ = call
    if bias is not None and bias.dtype != weight.dtype:
        return False
    return all(
        y is None or (y.is_floating_point() and y.device == x.device) for y in (x, weight, bias, state)
    )


def _may_write(state: Tensor) -> bool:
    return torch.is_inference_mode_enabled() or not state.is_inference()

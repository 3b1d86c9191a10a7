"""Routing the convolutions of a modeling module, and telling its recurrences where documents begin."""

from __future__ import annotations

import functools
import sys
from types import ModuleType

from torch import nn

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.adapters.probing.reflection import function_of
from rocm_accel.adapters.transformers import unserved
from rocm_accel.adapters.transformers.conv import cached_inputs, mixers
from rocm_accel.adapters.transformers.conv.translation import Convolution
from rocm_accel.adapters.transformers.functions import hosts_function, wrap_function

_CONVOLUTIONS = ("causal_conv1d_fn", "causal_conv1d_update")


def patch_model(modeling: ModuleType, patches: Patches) -> None:
    if not defines_convolution(modeling):
        unserved.count_in(modeling, "conv", patches)
        return
    for name in (*_CONVOLUTIONS, *mixers.RECURRENCES, mixers.WHOLE_LAYER, cached_inputs.FUNCTION):
        if (function := hosts_function(slot := Slot(modeling, name), patches)) is None:
            continue
        if name in _CONVOLUTIONS:
            wrap_function(slot, Convolution(function).around, patches)
        elif name in mixers.RECURRENCES:
            wrap_function(slot, mixers.Mixer(function, mixers.RECURRENCES[name]).around, patches)
        else:
            around = mixers.around_whole_layer if name == mixers.WHOLE_LAYER else cached_inputs.around
            wrap_function(slot, functools.partial(around, function), patches)


def defines_convolution(modeling: ModuleType | None) -> bool:
    """In older releases, the name holds a package's kernel or None."""
    function = function_of(getattr(modeling, _CONVOLUTIONS[0], None))
    return function is not None and owner_of(function) != "causal_conv1d"


def has_convolution(layer: nn.Module) -> bool:
    """Whether this is a hybrid's layer that holds the weights for such a function."""
    is_depthwise = (isinstance(x, nn.Conv1d) and x.groups == x.in_channels for x in layer.children())
    return any(is_depthwise) and defines_convolution(sys.modules.get(type(layer).__module__))

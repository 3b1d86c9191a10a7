"""Leaving only each row's last document in the inputs that a cache keeps for the next convolution."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from rocm_accel.adapters.patching import Method
from rocm_accel.adapters.transformers.conv import mixers
from rocm_accel.adapters.transformers.conv.documents import is_stated

#: This function fills the cache, and then runs the convolution.
FUNCTION = "causal_conv1d_forward"


def around(function: Method, host: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = host(*args, **kwargs)
    if is_stated(kwargs):
        _blank_earlier_documents(function, args, kwargs)
    return result


@torch.compiler.disable
def _blank_earlier_documents(function: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    given = dict(zip(inspect.signature(function).parameters, args, strict=False), **kwargs)
    cache, documents = given.get("cache"), mixers.layer.documents
    # With unpad, the cache has been given each row by itself.
    if cache is None or documents is None or documents.is_unpadded:
        return
    # A cache that records its past holds the convolution's own input, and may be cropped to any token.
    if not cache.is_recording_past(given["layer_idx"]):
        state = cache.get_conv_state(given["layer_idx"], state_idx=given.get("state_idx", 0))
        newest_first = documents.numbers[:, -state.shape[2] :].flip(1)
        is_earlier = (newest_first != newest_first[:, :1]).cumsum(1).flip(1) > 0
        state.masked_fill_(is_earlier[:, None], 0)

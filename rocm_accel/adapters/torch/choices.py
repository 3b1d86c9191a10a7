"""Whether the user has asked for torch's own kernels, and has a checkpoint's two passes agree on that."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend

from rocm_accel.running.interception import active_modes
from rocm_accel.system import torch_internals

_priorities = torch_internals.find("sdpa_priorities") or (lambda: [None])


class _Recomputation(threading.local):
    #: A recomputation holds the answer that the contexts around its backward pass give, and its forward's.
    answers: tuple[str | None, str | None] = None, None


_recomputation = _Recomputation()


def why_torch_s_own() -> str | None:
    around, in_forward = _recomputation.answers
    return in_forward if (reason := _by_contexts()) == around else reason


@contextlib.contextmanager
def as_in_forward(in_forward: str | None) -> Iterator[None]:
    outer, _recomputation.answers = _recomputation.answers, (_by_contexts(), in_forward)
    try:
        yield
    finally:
        _recomputation.answers = outer


def _by_contexts() -> str | None:
    # cuDNN's switch says nothing, since Transformer Engine turns it off when it is imported.
    cuda = torch.backends.cuda
    are_all_on = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled()
    if not are_all_on or _priorities()[0] == SDPBackend.MATH.value:
        return "SDPA's kernel has been chosen, as with sdpa_kernel"
    if any(type(mode).__module__ == "torch.utils.flop_counter" for mode in active_modes()):
        return "FlopCounterMode is active, and would not see our kernels"
    return None

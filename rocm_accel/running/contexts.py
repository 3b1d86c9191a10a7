"""The modes and switches of torch's that surround a call, and on which its route depends.

A checkpoint's recomputation must take its forward's route, although other contexts may surround the
backward pass. So it gets its forward's answers, unless the checkpointed function enters a context itself.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.backends import cuda
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from rocm_accel.running.overrides import foreign_kernel
from rocm_accel.system.torch_internals import find

#: This stands for any mode where torch does not show which one is active.
HIDDEN_MODE = type("a mode that this torch does not show", (), {"__module__": ""})()
dispatch_stack_length = find("dispatch_stack_length")
dispatch_stack_at = find("dispatch_stack_at") or (lambda _: HIDDEN_MODE)
_function_stack_length, _function_stack_at = find("function_stack_length"), find("function_stack_at")
if not (_function_stack_length and _function_stack_at):
    _function_stack_length = functools.partial(torch.overrides.has_torch_function, (None,))
    _function_stack_at = [HIDDEN_MODE].__getitem__
_forward_ad_level = find("forward_ad_level")
_sdpa_priorities = find("sdpa_priorities") or (lambda: [None])
CAN_TELL = bool(dispatch_stack_length and _forward_ad_level)

#: The modes of these packages only observe, save results for a checkpoint, or set a default device.
_KNOWN_MODES = ("torch.", "rocm_accel.")


def _active_modes() -> list[Any]:
    if not CAN_TELL:
        return []
    return [
        *map(_function_stack_at, range(_function_stack_length())),
        *map(dispatch_stack_at, range(dispatch_stack_length())),
    ]


def _sdpa_switches() -> tuple[bool, bool]:
    """Says whether torch's flash kernel is on, and whether its efficient one is."""
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()


def _is_sdpa_kernel_chosen() -> bool:
    # cuDNN's switch says nothing, since Transformer Engine turns it off when it is imported.
    are_all_on = all(_sdpa_switches()) and cuda.math_sdp_enabled()
    return not are_all_on or _sdpa_priorities()[0] == SDPBackend.MATH.value


class _Contexts(threading.local):
    """A recomputation shadows these on its own thread, so that an ordinary call pays nothing for it."""

    sdpa_switches = staticmethod(_sdpa_switches)
    is_sdpa_kernel_chosen = staticmethod(_is_sdpa_kernel_chosen)
    forward_ad_level = staticmethod(functools.partial(_forward_ad_level or (lambda _: -1), forward_ad))
    foreign_kernel = staticmethod(foreign_kernel)
    #: In a recomputation, the modes around the forward pass count in place of those around the backward.
    modes_around_forward: Sequence[type] = ()
    modes_around_backward: Sequence[Any] = ()


current = _Contexts()
_QUESTIONS = [name for name, value in vars(_Contexts).items() if isinstance(value, staticmethod)]


def _kinds_of_mode(is_in_torch_function: bool = False) -> list[type]:
    """torch takes a ``TorchFunctionMode`` off its stack for as long as the function that it has seen runs."""
    earlier = current.modes_around_forward
    kinds = [kind for kind in earlier if not (is_in_torch_function and issubclass(kind, TorchFunctionMode))]
    return kinds + [type(mode) for mode in _active_modes() if mode not in current.modes_around_backward]


def foreign_mode(is_in_torch_function: bool = False) -> str | None:
    """Names a mode or a registered kernel that may change values, and so has to see the host's own ops."""
    if reason := current.foreign_kernel():
        return reason
    if current.modes_around_forward or (CAN_TELL and (dispatch_stack_length() or _function_stack_length())):
        for kind in _kinds_of_mode(is_in_torch_function):
            if not kind.__module__.startswith(_KNOWN_MODES):
                return f"{kind.__name__} is active, and may redefine any torch function"
    return None


def why_sdpa_stays() -> str | None:
    """This is asked from inside torch's ``scaled_dot_product_attention``."""
    if current.is_sdpa_kernel_chosen():
        return "SDPA's kernel has been chosen, as with sdpa_kernel"
    if any(kind.__module__ == "torch.utils.flop_counter" for kind in _kinds_of_mode()):
        return "FlopCounterMode is active, and would not see our kernels"
    return foreign_mode(is_in_torch_function=True)


class Answers(NamedTuple):
    """What the contexts said when a checkpoint began its forward pass."""

    by_question: dict[str, Any]
    kinds_of_mode: list[type]

    @classmethod
    def now(cls) -> Answers:
        return cls({name: getattr(current, name)() for name in _QUESTIONS}, _kinds_of_mode())

    @contextlib.contextmanager
    def given_again(self) -> Iterator[None]:
        shadows, outer = vars(current), vars(current).copy()
        for name, answer in self.by_question.items():
            ask = getattr(_Contexts, name)
            shadows[name] = functools.partial(_as_in_forward, ask, ask(), answer)
        current.modes_around_forward, current.modes_around_backward = self.kinds_of_mode, _active_modes()
        try:
            yield
        finally:
            shadows.clear()
            shadows.update(outer)


def _as_in_forward(ask: Callable[[], Any], around_backward: Any, in_forward: Any) -> Any:
    now = ask()
    return in_forward if now == around_backward else now

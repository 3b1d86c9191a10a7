"""What every replacement asks before it translates a call."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rocm_accel.routing import router
from rocm_accel.routing.router import Route
from rocm_accel.running.contexts import foreign_mode
from rocm_accel.running.interception import why_intercepted


def is_compiling(host: str, op: str) -> bool:
    """Under ``torch.compile`` the host's own code is traced, so that no graph breaks."""
    if not torch.compiler.is_compiling():
        return False
    count_trace(host, op, "")
    return True


@torch.compiler.assume_constant_result
def count_trace(host: str, op: str, reason: str) -> bool:
    traced = "torch.compile traced the host's code (counted once for each trace)"
    return count_while_tracing(host, op, f"{traced}: {reason}" if reason else traced, "")


@torch.compiler.assume_constant_result
def count_while_tracing(host: str, op: str, text: str, remedy: str) -> bool:
    router.leave(host, op, text, remedy)
    return True


def route_to_host(host: str, op: str, tensors: Sequence[object]) -> Route | None:
    """Return None if these arguments can go to a kernel. Otherwise count the call as the host's."""
    first = tensors[0]
    if isinstance(first, torch.Tensor) and (unrouted := router.why_unrouted(first.device)):
        return router.leave(host, op, unrouted, is_stable=True)
    if reason := why_intercepted(tensors) or foreign_mode():
        return router.leave_or_raise(host, op, reason)
    return None

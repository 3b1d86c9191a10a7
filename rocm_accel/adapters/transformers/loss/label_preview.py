"""Learning, without emptying the GPU's queue, whether a loss will have tokens to skip."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.loss.runner import is_dense
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices


class LabelPreview:
    """The labels that a model was given, copied to the CPU ahead of its layers' kernels.

    The model will shift them, so they only say whether waiting for the final labels can pay.
    """

    def __init__(self, labels: Tensor) -> None:
        device = labels.device
        self._labels: Tensor | None = None
        self._copied: torch.Event | None = None
        if router.why_unrouted(device) or devices.is_capturing(device) or why_intercepted((labels,)):
            return
        self._labels = labels.to("cpu", non_blocking=True)
        if (stream := devices.current_stream(device)) is not None:
            self._copied = stream.record_event()

    def are_dense_and_valid(self, ignore_index: int, vocabulary: int) -> bool:
        if self._labels is None or self._labels.dtype != torch.long:
            return False
        if self._copied is not None:
            self._copied.synchronize()
        labels = self._labels.numpy(force=True)
        counted = labels[labels != ignore_index]
        return is_dense(counted.size, labels.size) and bool(counted.min() >= 0 and counted.max() < vocabulary)

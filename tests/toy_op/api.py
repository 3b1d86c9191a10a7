from typing import NamedTuple

import torch

from rocm_accel.running.custom_op import CustomOp
from rocm_accel.running.runner import PublicRunner


class Kind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    width: int


class Call(NamedTuple):
    x: torch.Tensor

    def kind(self):
        return Kind(self.x.device, self.x.dtype, self.x.shape[-1])

    def size(self):
        return self.x.numel()


def reference(call):
    return call.x.square()


_runner = PublicRunner("toy", Call, reference, CustomOp("square", "toy", Call, reference).run)


def square(x):
    return _runner.result(x)

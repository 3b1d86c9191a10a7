from typing import NamedTuple

import torch

from rocm_accel.registry import DIRECT
from rocm_accel.routing import router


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


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, backend, x):
        ctx.backend = backend
        ctx.save_for_backward(x)
        return backend.forward(Call(x))

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.backend.backward(Call(*ctx.saved_tensors), grad)


def square(x):
    backend = router.choose(DIRECT, "toy", [Call(x)]).backend
    return x.square() if backend is None else Square.apply(backend, x)

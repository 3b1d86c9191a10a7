"""No product of the loss stores past 2 GiB, where hipBLASLt can lose results."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rocm_accel.ops.loss.backends import base
from rocm_accel.ops.loss.backends.pytorch import TorchLoss
from rocm_accel.ops.loss.backends.triton_backend import TritonLoss
from rocm_accel.ops.loss.call import LossCall
from rocm_accel.ops.loss.cases import LossCase
from rocm_accel.routing import samples


class Products(TorchDispatchMode):
    #: As one of torch's observers, it leaves the backward pass to the back end.
    __module__ = "torch.observers"

    def __init__(self):
        super().__init__()
        self.bytes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.bytes.append(len(out) * out.stride(0) * out.element_size())
        return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_at_the_sizes_of_gemma_3_27b(monkeypatch, dtype):
    monkeypatch.setattr(TritonLoss, "cross_entropy", lambda *_: None)
    hidden, weight = (torch.empty(rows, 5376, dtype=dtype, device="meta") for rows in (32768, 262208))
    call = LossCall(
        hidden, weight, None, None, hidden.new_empty(32768, dtype=torch.long), -100, "sum", 1.0, None
    )
    with Products() as products:
        TritonLoss().loss(call, (True, True, False))
    assert 0.9 * 2**31 < max(products.bytes) <= 2**31


def test_products_that_are_cut_up_give_the_same_results(monkeypatch, device):
    monkeypatch.setattr(base, "_MOST_PRODUCT_BYTES", 2**14)
    sample = LossCase(1031, has_bias=True).sample(samples.Inputs(device, torch.float32, seed=0), 37)
    exact = samples.exact_results(sample)
    with Products() as products:
        samples.check(sample, TorchLoss(), exact)
    assert max(products.bytes) == 2**14

"""AITER's real ``gmm`` and ``ptgmm``, on the calls that they get wrong when unguarded."""

import pytest
import torch

import rocm_accel
from tests.ops.experts.calls import assert_right, ours, random_index, random_tensors
from tests.support import results_and_gradients

pytestmark = pytest.mark.usefixtures("aiter_triton", "nan_filled_memory")


def test_idle_experts_skipped_rows_and_strided_weights(device, routes):
    rocm_accel.enable(experts="aiter-triton", strict=True)
    uneven = torch.tensor([1] + [2] * 127, device=device)[:, None]
    for index in (uneven, uneven.where(torch.rand(128, 1, device=device) < 0.5, 4), uneven + 4, uneven[:1]):
        tensors = random_tensors(index, dtype=torch.float16)
        tensors[3] = tensors[3].repeat(1, 1, 2)[..., :16]
        for gradient in assert_right(index, tensors)[3:]:
            assert not gradient[[0, 3]].any()
    assert_right(uneven[:0], random_tensors(uneven[:0], dtype=torch.float16))
    assert routes.calls("experts") == {"aiter-triton": 5}


def test_it_reads_no_count_from_the_device(device, routes, monkeypatch):
    rocm_accel.enable(experts="aiter-triton")
    index = random_index(device)
    tensors = random_tensors(index, dtype=torch.float16)
    first = results_and_gradients(ours(index), tensors)
    with monkeypatch.context() as patch:
        for name in ("item", "tolist", "__bool__"):
            patch.setattr(torch.Tensor, name, None)
        second = results_and_gradients(ours(index), tensors)
    assert all(map(torch.equal, first, second))
    assert routes.calls("experts") == {"aiter-triton": 2}

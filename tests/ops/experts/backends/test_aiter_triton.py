"""AITER's real ``gmm`` and ``ptgmm``, on the calls that they get wrong when unguarded."""

import importlib
from unittest import mock

import pytest
import torch
from packaging.version import Version

import rocm_accel
from rocm_accel.libraries.aiter import installation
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


@pytest.mark.parametrize(("version", "is_kept"), [("0.1.15", False), ("0.1.16", True)])
def test_its_grid_is_replaced_only_in_the_releases_that_need_it(
    device, routes, monkeypatch, version, is_kept
):
    """Later ones may give that private helper other arguments and results."""
    monkeypatch.setattr(installation, "_version", lambda folder: Version(version))
    module = importlib.import_module("aiter.ops.triton.gmm")
    monkeypatch.setattr(module, "_gmm_grid", grid := mock.Mock(wraps=module._gmm_grid))
    rocm_accel.enable(experts="aiter-triton")
    index = random_index(device)
    assert_right(index, random_tensors(index, dtype=torch.float16))
    assert (routes.calls("experts"), grid.called) == ({"aiter-triton": 1}, is_kept)

"""The kernels of a replayed step against float64, and the calls that they leave to torch."""

import pytest
import torch
from torch.nn.functional import linear

from rocm_accel import registry
from rocm_accel.ops.decode.backends import shortcuts
from rocm_accel.ops.decode.cases import CASES, DecodeCase
from rocm_accel.ops.decode.replayable import OpCheck, checked
from rocm_accel.routing import samples
from tests.support import assert_as_accurate, needs_gpu

pytest.importorskip("triton")


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], shortcuts.launch
    monkeypatch.setattr(shortcuts, "can_run", lambda x: x.dtype != torch.float64)
    monkeypatch.setattr(
        shortcuts, "launch", lambda how, *rest: seen.append(how.__name__) or launch(how, *rest)
    )
    return seen


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 16), (131, 577), (7, 4100)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_layer_on_one_row(device, launches, dtype, rows, width, has_bias):
    # The weight is a slice, with NaN all around it.
    weight = torch.full((rows + 2, width + 3), torch.nan, device=device, dtype=dtype)[1:-1, 2:-1].normal_()
    inputs = [torch.randn(1, 1, width).to(weight), weight, *[torch.randn(rows).to(weight)] * has_bias]
    with torch.no_grad(), checked(OpCheck(weight.device)):
        ours = linear(*inputs)
    assert_as_accurate([ours], [linear(*inputs)], [linear(*(x.double() for x in inputs))])
    assert launches == ["_product"]


@pytest.mark.parametrize(
    "product",
    [
        lambda x, weight: linear(x, weight),
        lambda x, weight: x[:1] @ weight,
        lambda x, weight: linear(x.flatten()[None, ::2], weight),
        lambda x, weight: torch.addmm(x[0], x[:1], weight.T, beta=2),
        lambda x, weight: torch.addmm(x[0, :1], x[:1], weight.T),
    ],
)
def test_other_products_stay_with_torch(device, launches, product):
    x, weight = torch.randn(2, 8, device=device), torch.randn(8, 8, device=device)
    with checked(OpCheck(x.device)):
        ours = product(x, weight)
    assert torch.equal(ours, product(x, weight))
    assert launches == []


@pytest.mark.parametrize("sizes", [(64, 64), (24, 5)])
def test_a_token_is_written_to_its_slot_alone(device, launches, sizes):
    buffers = tuple(torch.randn(3, 2, 7, size, device=device) for size in sizes)
    new = tuple(torch.randn(size, 2, 1, 3, device=device).permute(3, 1, 2, 0) for size in sizes)
    slot = torch.tensor([0, 4], device=device)[1:]
    wanted = [buffer.index_copy(2, slot, x) for buffer, x in zip(buffers, new, strict=True)]
    shortcuts.append(buffers, new, slot)
    assert all(map(torch.equal, buffers, wanted))
    assert launches == ["_append"]


def test_the_sample_step_is_replayed_on_both_kernels(device, graphs, launches):
    case = CASES["one row, odd width"] if device.type == "cuda" else DecodeCase(1, 36)
    sample = case.sample(samples.Inputs(torch.empty(0, device=device).device, torch.float16, seed=0), 8)
    samples.check(sample, registry.backend("decode", "graph"), samples.exact_results(sample))
    # Once to warm up, and once to capture.
    assert launches == ["_product", "_append", "_product"] * 2


@needs_gpu
def test_a_weight_past_two_billion_elements(launches):
    weight = torch.zeros(2**19 + 3, 4096, device="cuda", dtype=torch.float16)
    weight[-1] = 1
    with checked(OpCheck(weight.device)):
        ours = linear(torch.ones_like(weight[:1]), weight)
    assert (ours[0, -1], ours.count_nonzero(), launches) == (4096, 1, ["_product"])

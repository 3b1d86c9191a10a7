import pytest
import torch

import rocm_accel
from rocm_accel.ops.experts.activation import FUNCTIONS, Activation
from rocm_accel.ops.experts.backends import triton_tiles
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.ops.experts.backends.triton_backend import TritonExperts
from tests.ops.experts.calls import assert_right, formula, ours, random_index, random_tensors
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients, run_python


@pytest.mark.parametrize(("slots", "experts"), [(1, 5), (7, 24), (300, 20), (100, 2), (256, 1), (9000, 3)])
def test_the_sort_is_stable_and_its_tiles_cover_each_row_once(device, slots, experts):
    # Squaring makes the loads uneven.
    index = (torch.rand(slots, 1, device=device).square() * (experts + 1)).long()
    groups, expected = TritonExperts().sort(index, experts), ExpertsBackend().sort(index, experts)
    assert torch.equal(groups.order, expected.order)
    assert torch.equal(groups.bounds, expected.bounds)
    height = triton_tiles.height((), slots, experts)
    tiles = groups.tiles[: slots // height + experts + 1].tolist()
    covered = [(row, group) for group, first, end in tiles for row in range(first, min(first + height, end))]
    assert covered == list(enumerate(index.flatten().sort().values.tolist()))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    "options", [{"gated": False}, {}, {"interleaved": True, "limit": 2.0, "up_offset": 1.0}]
)
def test_each_activation_and_its_gradients(device, function, options):
    activation, index = Activation(function, **options), random_index(device, tokens=5)
    projected = 3 * torch.randn(10, 600 if activation.gated else 300, device=device)
    # Exactly at a clamp the gradient passes, and a NaN is never clamped away.
    projected[0, :4] = torch.tensor([2, -2, 0, 2])
    projected[1, 0] = torch.nan
    others = (
        torch.randn(10, 300, device=device),
        torch.rand(5, 2, device=device),
        ExpertsBackend().sort(index, 4),
    )
    results = []
    for backend in (TritonExperts(), ExpertsBackend()):
        grad_projected, *rest = backend.activate_backward(projected, *others, activation)
        results.append([backend.activate(projected, activation), grad_projected[[0, *range(2, 10)]], *rest])
    torch.testing.assert_close(*results, equal_nan=True, rtol=1e-4, atol=1e-4)


def test_widths_of_several_tiles_in_half_precision(device, routes):
    rocm_accel.enable(experts="triton")
    index = random_index(device, tokens=20, experts=2)
    tensors = random_tensors(index, experts=2, width=704, intermediate=96, dtype=torch.float16)
    host, exact = (results_and_gradients(formula(index), tensors, dtype) for dtype in (None, torch.float64))
    assert_as_accurate(results_and_gradients(ours(index), tensors), host, exact)
    assert routes.calls("experts") == {"triton": 1}


def test_weights_past_32_bit_offsets(device, routes):
    rocm_accel.enable(experts="triton")
    index = random_index(device, experts=3)
    tensors = random_tensors(index, experts=3, dtype=torch.float16)
    # Pages that are never touched cost no memory.
    memory = torch.empty(2**31 + 2**12, dtype=torch.float16, device=device)
    tensors[2] = memory.as_strided((3, 32, 32), (2**30, 32, 1)).copy_(tensors[2])
    assert_right(index, tensors)
    assert routes.calls("experts") == {"triton": 1}


@pytest.mark.once
def test_without_triton_the_next_back_end_runs():
    run_python("""
        import sys
        sys.modules["triton"] = None
        import torch, rocm_accel
        weight, index = torch.ones(1, 2, 2), torch.tensor([[0], [1]])
        out = rocm_accel.experts(weight[0], index, torch.ones(2, 1), weight, weight, activation="relu")
        assert out.tolist() == [[4, 4], [0, 0]]
        [route] = rocm_accel.report().to_dict()["routes"]
        assert route["backend"] == "torch" and "triton" in route["reasons"][0]
    """)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_captured_graph_follows_new_routing_bit_for_bit(device, routes, dtype):
    """Capture fails if anything waits for the GPU."""
    rocm_accel.enable(experts="triton")
    index = random_index(device, tokens=500)
    tensors = [x.requires_grad_() for x in random_tensors(index, dtype=dtype)]

    def step(function):
        out = function(*tensors)
        return [out.detach(), *torch.autograd.grad(out, tensors, out.detach())]

    step(ours(index))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step(ours(index))
    index.copy_(random_index(device, tokens=500))
    graph.replay()
    assert all(map(torch.equal, replayed, step(ours(index))))
    assert_near(replayed[:1], step(formula(index))[:1], 0.03)
    assert routes.backends("experts") == {"triton"}

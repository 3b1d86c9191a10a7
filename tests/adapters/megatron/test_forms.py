"""Each form that Megatron runs unfused, against its own code in float64."""

import pytest
import torch
from megatron.core.models.common.embeddings import rope_utils

import rocm_accel
from tests.adapters.megatron.support import (
    RELEASE,
    YARN,
    against_stock,
    bounds_of,
    dense,
    group_of,
    rotate,
    since,
)
from tests.support import assert_near, needs_gpu

DTYPES = [torch.float32, torch.bfloat16 if torch.cuda.is_available() else torch.float16]
#: Each has the shape of its angles, for a tensor of [6, 2, 3, 16], and its options.
DENSE = {
    "plain": ((6, 1, 1, 16), {}),
    "YaRN": ((6, 1, 1, 16), {"mscale": YARN}),
    "interleaved": ((6, 1, 1, 16), {"interleaved": True}),
    "partial, with YaRN": ((6, 1, 1, 12), {"mscale": YARN}),
    "multimodal": ((6, 2, 1, 16), {}),
    "latent": ((6, 1, 1, 16), {"latent": True, "mscale": YARN}),
    "latent, partial": ((6, 1, 1, 8), {"latent": True}),
    "one position for all": ((1, 1, 1, 16), {}),
    "batch first": ((1, 2, 1, 16), {}),
}
#: Each has the rows of its table for sequences of 4, 0, 12 and 8, its number of ranks, and its options.
PACKED = {
    "plain": (12, 1, {}),
    "YaRN, with a longer table": (30, 1, {"mscale": YARN}),
    "latent": (12, 1, {"latent": True, "mscale": YARN}),
    "a row for each token": (24, 1, {}),
    "two ranks": (12, 2, {"mscale": YARN}),
    "two ranks, a row for each token": (24, 2, {}),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", DENSE)
def test_dense(form, dtype, device, routes):
    shape, options = DENSE[form]
    # The heads are a part of a wider projection, as in a model.
    t, freqs = torch.randn(6, 2, 3, 24).to(device, dtype)[..., 8:], torch.randn(shape, device=device)
    against_stock(lambda t: rotate(t, freqs, **options), [t], strict=True)
    assert routes.calls("rope") == {"triton": 1}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", PACKED)
def test_packed(form, dtype, device, routes):
    rows, ranks, options = PACKED[form]
    t, freqs = torch.randn(3, 24 // ranks, 16).to(device, dtype), torch.randn(rows, 1, 1, 16, device=device)
    bounds, group = bounds_of([4, 0, 12, 8], device), group_of(ranks, ranks - 1)
    against_stock(lambda t: rotate(t, freqs, bounds, group=group, **options), [t.transpose(0, 1)])
    # 0.12 passes each sequence to the dense function, where an empty one stays with Megatron.
    assert routes.calls("rope") == ({"triton": 1} if RELEASE >= (0, 13) else {"triton": 3, "host": 1})


def test_packed_and_interleaved(device, routes):
    """Before 0.15, Megatron fails here on an empty sequence."""
    t, freqs = torch.randn(10, 3, 16, device=device), torch.randn(6, 1, 1, 12, device=device)
    against_stock(lambda t: rotate(t, freqs, bounds_of([4, 6], device), interleaved=True), [t])
    assert routes.backends("rope") == {"triton"}


@pytest.mark.parametrize("packed", [False, True])
def test_learned_angles_get_their_gradient(packed, device, routes):
    t = torch.randn((10, 3, 16) if packed else (6, 2, 3, 16), device=device)
    freqs, bounds = torch.randn(6, 1 if packed else 2, 1, 8, device=device), bounds_of([4, 6], device)
    against_stock(lambda t, freqs: rotate(t, freqs, bounds if packed else None, mscale=YARN), [t, freqs])
    assert routes.backends("rope") == {"triton"}


def test_a_second_derivative(device, routes):
    t, freqs = torch.randn(6, 2, 3, 8, device=device), torch.randn(6, 1, 1, 8, device=device)

    def gradient(t):
        return torch.autograd.grad(rotate(t, freqs, mscale=YARN).square().sum(), t, create_graph=True)

    against_stock(gradient, [t])
    assert routes.calls("rope") == {"triton": 1}


def test_inference_with_cosines_and_sines_keeps_megatrons_result(device, routes, monkeypatch):
    monkeypatch.setattr(rope_utils, "apply_rotary_emb_flash", None)
    t, (cos, sin) = torch.randn(6, 2, 3, 16, device=device), torch.randn(2, 6, 8, device=device)
    against_stock(lambda t: rope_utils.apply_rotary_pos_emb_with_cos_sin(t, cos, sin), [t])
    assert routes.calls("rope") == {"triton": 1}


@pytest.mark.parametrize("shape", [(6, 1, 16), pytest.param((6, 1, 1, 16), marks=since(0, 20))])
def test_tokens_without_a_batch_axis(shape, device, routes):
    t, freqs = torch.randn(6, 3, 16, device=device), torch.randn(shape, device=device)
    against_stock(lambda t: dense(t, freqs), [t])
    assert routes.calls("rope") == {"triton": 1}


@since(0, 20)
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("restored", [False, True])
def test_inverse_rotations_and_restored_pairs(inverse, restored, device, routes):
    t, freqs = torch.randn(6, 2, 3, 16, device=device), torch.randn(6, 1, 1, 12, device=device)
    options = {"latent": True, "inverse": inverse, "mla_output_remove_interleaving": restored}
    against_stock(lambda t: rotate(t, freqs, mscale=YARN, **options), [t])
    assert routes.calls("rope") == {"triton": 1}


@since(0, 20)
def test_padding_after_the_last_sequence(device, routes):
    t, freqs = torch.randn(14, 3, 16, device=device), torch.randn(6, 1, 1, 16, device=device)
    for longest in (6, None):
        against_stock(lambda t, n=longest: rotate(t, freqs, bounds_of([4, 6], device), max_seqlen=n), [t])
    assert routes.calls("rope") == {"triton": 2}


@pytest.mark.parametrize(("values", "ranks"), [([2, 6, 10], 1), ([0, 9, 17], 2)])
def test_unusual_bounds_that_megatron_takes_keep_its_positions(values, ranks, device, routes):
    t = torch.randn(8, 3, 8, device=device)
    freqs, bounds = torch.randn(16, 1, 1, 8, device=device), torch.tensor(values, device=device)
    against_stock(lambda t: rotate(t, freqs, bounds, group=group_of(ranks, 0)), [t])
    assert routes.backends("rope") == {"triton"}


def test_tables_from_inference_mode_serve_in_training(device, routes):
    with torch.inference_mode():
        freqs, bounds = torch.randn(6, 1, 1, 8, device=device), bounds_of([4, 6], device)
    against_stock(lambda t: rotate(t, freqs), [torch.randn(6, 2, 3, 8, device=device)])
    against_stock(lambda t: rotate(t, freqs, bounds), [torch.randn(10, 3, 8, device=device)])
    assert routes.backends("rope") == {"triton"}


def test_latent_attention_with_learned_angles_may_overwrite_its_input(device, routes):
    def write_back(t, freqs):
        t = t * 1
        return t.copy_(rotate(t, freqs, latent=True))

    against_stock(
        write_back, [torch.randn(6, 2, 3, 8, device=device), torch.randn(6, 1, 1, 8, device=device)]
    )
    assert routes.calls("rope") == {"triton": 1}


class _Reads(torch.overrides.TorchFunctionMode):
    # A mode from any other module would stop all routing.
    __module__ = "torch.testing"
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.Tensor.tolist, torch.Tensor.item, torch.Tensor.__bool__)
        return function(*args, **(kwargs or {}))


@since(0, 13)
def test_bounds_are_read_once_until_they_change(device, routes):
    t, freqs = torch.randn(10, 3, 8, device=device), torch.randn(8, 1, 1, 8, device=device)
    bounds, others = bounds_of([4, 6], device), bounds_of([7, 3], device)
    expected = [rotate(t, freqs, x) for x in (bounds, others)]
    rocm_accel.enable(anywhere=True, rope="triton")
    rotate(t, freqs, others)
    with _Reads() as reads:
        results = [rotate(t, freqs, bounds) for _ in range(3)]
        assert reads.count == 1
        bounds.copy_(others)
        assert_near([results[-1], rotate(t, freqs, bounds)], expected, 1e-6)
    assert (reads.count, routes.calls("rope")) == (2, {"triton": 5})


@needs_gpu
@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=since(0, 13))])
def test_a_repeated_call_does_not_wait_and_a_graph_follows_new_inputs(packed, device, routes):
    t = torch.randn((10, 4, 64) if packed else (8, 2, 4, 64), device=device)
    freqs, grad = torch.randn(8, 1, 1, 64, device=device), torch.randn_like(t)
    bounds = bounds_of([4, 6], device) if packed else None

    def both_passes():
        leaf = t.detach().requires_grad_()
        out = rotate(leaf, freqs, bounds, mscale=YARN)
        return [out.detach(), *torch.autograd.grad(out, leaf, grad)]

    rocm_accel.enable(anywhere=True, rope="triton")
    both_passes()
    torch.cuda.synchronize()
    # A wait for the device would raise during the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both_passes()
    assert routes.calls("rope") == {"triton": 2}
    rocm_accel.disable()
    t.normal_()
    freqs.normal_()
    if packed:
        bounds.copy_(bounds_of([7, 3], device))
    graph.replay()
    assert_near(results, both_passes(), 1e-6)

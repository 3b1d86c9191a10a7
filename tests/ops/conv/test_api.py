import functools
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import rocm_accel
from rocm_accel import causal_conv
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients

LAYOUTS = {
    "a transposed projection": lambda x: x.mT.contiguous().mT,
    "dense": lambda x: x,
    "a slice of a projection": lambda x: functional.pad(x.mT, (3, 2))[..., 3:-2].mT,
    "every other token": lambda x: x.repeat_interleave(2, 2)[..., ::2],
    "one row for all": lambda x: x[:1].expand(x.shape),
}


@pytest.fixture(params=["triton", "torch"])
def backend(request, routes):
    torch.manual_seed(0)
    rocm_accel.enable(hosts=[], conv=request.param)
    yield request.param
    assert routes.backends("conv") == {request.param}


def plain(x, weight, bias=None, activation=None, dilation=1):
    padded = functional.pad(x, ((weight.shape[1] - 1) * dilation, 0))
    out = functional.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=len(weight))
    return functional.silu(out) if activation else out


def tensors(device, length=21, taps=4, channels=12):
    shapes = (2, channels, length), (channels, taps), (channels,)
    return [torch.randn(shape).to(device) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_it_is_as_accurate_as_pytorch_on_small_and_large_values(backend, device, dtype):
    ours, stock = (functools.partial(function, activation="silu") for function in (causal_conv, plain))
    for scale in (1, 100):
        x, *weights = (x.to(dtype) for x in tensors(device))
        inputs = x * scale, *weights
        found = [results_and_gradients(function, inputs) for function in (ours, stock)]
        assert_as_accurate(*found, results_and_gradients(stock, inputs, torch.float64))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_left_as_it_was(backend, device, layout):
    x, weight, bias = tensors(device)
    inputs = LAYOUTS[layout](x), weight.t().contiguous().t(), bias
    before = [x.clone() for x in inputs]
    exact = results_and_gradients(plain, inputs, torch.float64)
    assert_near(results_and_gradients(causal_conv, inputs), exact, 1e-5)
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize(
    ("length", "taps", "dilation"), [(1, 4, 1), (2, 3, 1), (5, 1, 1), (2, 4, 3), (40, 2, 2)]
)
def test_rows_may_be_shorter_than_the_filter(backend, device, length, taps, dilation):
    inputs = tensors(device, length, taps)
    ours, stock = (functools.partial(function, dilation=dilation) for function in (causal_conv, plain))
    assert_near(
        results_and_gradients(ours, inputs), results_and_gradients(stock, inputs, torch.float64), 1e-5
    )


def test_frozen_weights_get_no_gradient(backend, device):
    x, weight, bias = tensors(device)
    exact = results_and_gradients(lambda x: plain(x, weight.double(), bias.double()), [x], torch.float64)
    assert_near(results_and_gradients(lambda x: causal_conv(x, weight, bias), [x]), exact, 1e-5)


@pytest.mark.parametrize("dilation", [1, 2])
def test_each_document_is_convolved_by_itself(backend, device, dilation):
    bounds, inputs = (0, 1, 3, 16, 17, 21), tensors(device)
    # A number that comes back begins a new document.
    numbers = torch.tensor([0, 5, 0, 1, 2]).repeat_interleave(torch.tensor(bounds).diff()).expand(2, -1)
    options = {"activation": "silu", "dilation": dilation}

    def one_by_one(x, *weights):
        return torch.cat([plain(x[..., a:b], *weights, **options) for a, b in pairwise(bounds)], 2)

    ours = functools.partial(causal_conv, documents=numbers.to(device), **options)
    exact = results_and_gradients(one_by_one, inputs, torch.float64)
    assert_near(results_and_gradients(ours, inputs), exact, 1e-5)


def test_a_dilated_tap_does_not_jump_over_a_document(backend, device):
    x, numbers = torch.tensor([[[1.0, 10, 100]]], device=device), torch.tensor([[0, 1, 0]], device=device)
    assert torch.equal(causal_conv(x, x.new_ones(1, 2), dilation=2, documents=numbers), x)


def test_nan_stays_in_its_document_in_both_passes(backend, device):
    x, weight, bias = tensors(device)
    numbers = (torch.arange(21, device=device) // 7).expand(2, -1)
    x[..., 7:14] = torch.nan
    ours = functools.partial(causal_conv, weight=weight, bias=bias, activation="silu", documents=numbers)
    for result in results_and_gradients(ours, [x]):
        assert torch.equal(result.isnan(), x.isnan())


@pytest.mark.parametrize("kept", [3, 4, 9])
def test_steps_on_a_state_give_the_whole_row_s_results(backend, device, kept):
    x, weight, bias = tensors(device, length=11)
    state = torch.zeros(2, kept, 12, device=device).mT
    steps = [causal_conv(token, weight, bias, activation="silu", state=state) for token in x.split(1, 2)]
    assert_near([torch.cat(steps, 2)], [plain(x.double(), weight.double(), bias.double(), "silu")], 1e-5)
    assert torch.equal(state, x[..., -kept:])


def test_autograd_notices_that_a_step_has_changed_the_state(backend, device):
    x, weight, _ = tensors(device, length=1)
    state, factor = torch.ones(2, 12, 3, device=device), torch.ones((), device=device, requires_grad=True)
    loss = (state * factor).sum()
    causal_conv(x, weight, state=state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@needs_gpu
def test_offsets_may_pass_32_bits(routes):
    rocm_accel.enable(hosts=[], conv="triton")
    torch.manual_seed(0)
    wide = torch.empty(2, 40, 2**26 - 8, device="cuda", dtype=torch.float16)
    inputs = wide[..., :64].normal_().mT, torch.randn(64, 4).to(wide)
    exact = results_and_gradients(plain, inputs, torch.float64)
    assert_near(results_and_gradients(causal_conv, inputs), exact, 2e-3)
    assert routes.backends("conv") == {"triton"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(3, 5)}, ValueError, r"x must be \[batch, channels, length\]"),
        ({"weight": torch.ones(3, 1, 4)}, ValueError, r"weight must be \[3 channels, taps\]"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must be \[3 channels\]"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor"),
        ({"activation": "gelu"}, ValueError, 'activation must be "silu" or None'),
        ({"dilation": 0}, ValueError, "dilation must be at least 1"),
        ({"documents": torch.ones(2, 5)}, TypeError, "documents must be an int32 or int64 tensor"),
        ({"documents": torch.ones(5).int()}, ValueError, r"documents must be \[2 rows, 5 tokens\]"),
        ({"state": torch.ones(2, 3, 2)}, ValueError, r"state must be \[2, 3, 3 or more\]"),
        ({"state": torch.ones(2, 3, 3)}, ValueError, "takes one token"),
        ({"x": torch.ones(2, 3, 1), "state": torch.ones(3, 3).expand(2, 3, 3)}, ValueError, "expanded"),
        ({"x": torch.ones(2, 3, 1).requires_grad_(), "state": torch.ones(2, 3, 3)}, ValueError, "no_grad"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        causal_conv(**{"x": torch.ones(2, 3, 5), "weight": torch.ones(3, 4), **changes})

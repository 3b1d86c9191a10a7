import functools

import pytest
import torch
from torch.nn import functional

import rocm_accel
from rocm_accel import glu
from tests.ops.norm.test_api import LAYOUTS
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@pytest.fixture(params=["triton", "torch"])
def backend(request, routes):
    rocm_accel.enable(hosts=[], glu=request.param)
    yield request.param
    assert routes.backends("glu") == {request.param}


def plain(gate, up=None, activation="silu"):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return ACTIVATIONS[activation](gate) * up


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_is_as_accurate_as_pytorch_on_small_and_large_values(backend, device, activation, dtype):
    ours, stock = (functools.partial(function, activation=activation) for function in (glu, plain))
    for scale in (2, 200):
        gate, up = (torch.randn(2, 2, 5, 300, device=device) * torch.tensor(scale)).to(dtype)
        for inputs in ((gate, up / scale), (gate / scale**0.5,)):
            found = [results_and_gradients(function, inputs) for function in (ours, stock)]
            assert_as_accurate(*found, results_and_gradients(stock, inputs, torch.float64))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_results_of_a_dense_copy(backend, device, layout):
    gate = LAYOUTS[layout](torch.randn(2, 5, 4, 24, device=device))
    up = torch.randn(gate.shape, device=device)
    for inputs in [(gate, up), (up, gate), *[(gate,)] * (gate.shape[-1] % 2 == 0)]:
        before = [x.clone() for x in inputs]
        assert_near(
            results_and_gradients(glu, inputs), results_and_gradients(plain, inputs, torch.float64), 1e-5
        )
        assert all(map(torch.equal, inputs, before))


def test_a_sum_and_a_tensor_given_twice(backend, device):
    x = torch.randn(3, 40, device=device)
    for create_graph in (False, True):
        ours, exact = (
            torch.autograd.grad(f(x.requires_grad_(), x).sum(), x, create_graph=create_graph)
            for f in (glu, plain)
        )
        assert_near([ours[0].detach()], [exact[0].detach()], 1e-5)


def test_it_keeps_only_its_inputs_for_the_backward_pass(backend, device):
    gate, up = (torch.randn(3, 40, device=device, requires_grad=True) for _ in range(2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        glu(gate, up)
    assert [x.data_ptr() for x in saved] == [gate.data_ptr(), up.data_ptr()]


@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_traces_the_formula(device, recorder):
    inputs = [torch.randn(3, 16, device=device)]
    compiled = torch.compile(lambda x: glu(x), backend=recorder.backend, fullgraph=True)
    assert_near(results_and_gradients(compiled, inputs), results_and_gradients(plain, inputs), 1e-5)
    assert recorder.count("silu") == 1


@needs_gpu
def test_offsets_past_2_to_the_31(routes):
    rocm_accel.enable(hosts=[], glu="triton")
    x = torch.randn(58300, 36864, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    out = glu(x)
    (grad,) = torch.autograd.grad(out.sum(), x)
    tail = x.detach()[-4:].double().requires_grad_()
    assert_near([out[-4:], grad[-4:]], [plain(tail), *torch.autograd.grad(plain(tail).sum(), tail)], 1e-2)
    assert routes.calls("glu") == {"triton": 1}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None,), {}, "gate must be a tensor"),
        ((torch.ones(()),), {}, "it is a scalar"),
        ((torch.ones(2, 5),), {}, "cannot be 5 long"),
        ((torch.ones(2, 4), torch.ones(4)), {}, r"up has shape \(4,\), but gate has \(2, 4\)"),
        ((torch.ones(4), torch.ones(4).half()), {}, "up is torch.float16"),
        ((torch.ones(4), torch.ones(4, device="meta")), {}, "up is on meta"),
        ((torch.ones(4),), {"activation": "relu"}, "one of silu, gelu, gelu_tanh, not 'relu'"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        glu(*arguments, **options)

import pytest
import torch

import rocm_accel
from rocm_accel import rms_norm
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients


@pytest.fixture(params=["triton", "torch"])
def backend(request, routes):
    rocm_accel.enable(hosts=[], norm=request.param)
    yield request.param
    assert routes.backends("norm") == {request.param}


def normed(x, eps=1e-6):
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def plain(x, weight):
    return (weight * normed(x)).to(x.dtype)


FORMS = {
    "Llama": (lambda x, w: w * normed(x).to(x.dtype), {"cast_first": True}),
    "gpt-oss": (plain, {}),
    "Gemma": (lambda x, w: plain(x, 1 + w.to(normed(x).dtype)), {"zero_centered": True}),
}
LAYOUTS = {
    "transposed heads": lambda x: x.transpose(1, 2),
    "heads of a fused projection": lambda x: x[:, :, 1:3],
    "every other channel": lambda x: x[..., ::2],
    "channels first": lambda x: x.transpose(2, 3),
    "unaligned": lambda x: x[..., 1:],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "one row": lambda x: x[0, 0, 0],
    "one channel": lambda x: x[..., :1],
    "five axes": lambda x: x.unflatten(2, (2, 2)).permute(2, 0, 3, 1, 4),
}


@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_rounds_where_its_model_does(backend, device, form, weight_dtype):
    host, options = FORMS[form]
    inputs = torch.randn(2, 9, 96, device=device).half(), torch.randn(96, device=device).to(weight_dtype)
    ours = results_and_gradients(lambda x, w: rms_norm(x, w, **options), inputs)
    stock = results_and_gradients(host, inputs)
    assert_as_accurate(ours, stock, results_and_gradients(host, inputs, torch.float64))
    assert (~torch.isclose(ours[0], stock[0], rtol=1e-5, atol=0)).float().mean() < 0.01


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_results_of_a_dense_copy(backend, device, layout):
    x = LAYOUTS[layout](torch.randn(2, 5, 4, 24, device=device))
    weight = torch.randn(2 * x.shape[-1], device=device)[::2]
    before = x.clone()
    ours = results_and_gradients(rms_norm, (x, weight))
    assert_near(ours, results_and_gradients(plain, (x, weight), torch.float64), 1e-5)
    assert torch.equal(x, before)
    assert x.ndim > 4 or ours[0].is_contiguous() == plain(x, weight).is_contiguous()


def test_one_call_takes_gradients_of_any_layout_and_leaves_them_alone(backend, device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 4, 16), (16,)))
    out, exact = rms_norm(x.transpose(1, 2), weight), plain(x.transpose(1, 2).double(), weight)
    dense, one = torch.randn(out.shape, device=device), torch.ones((), device=device)
    for grad in (dense, one.expand(out.shape), dense.mT.contiguous().mT, torch.randn_like(out)):
        before = grad.clone()
        ours = torch.autograd.grad(out, (x, weight), grad, retain_graph=True)
        assert_near(ours, torch.autograd.grad(exact, (x, weight), grad.double(), retain_graph=True), 1e-5)
        assert torch.equal(grad, before)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
def test_the_weights_gradient_adds_up_many_tiles_and_a_partial_one(backend, device):
    inputs = torch.randn(331, 200, device=device), torch.randn(200, device=device)
    ours = results_and_gradients(lambda x, w: rms_norm(x, w, 0.0), inputs)
    assert_near(ours, results_and_gradients(lambda x, w: w * normed(x, 0.0), inputs, torch.float64), 1e-5)


@pytest.mark.parametrize("learning", ["input", "weight", "input, with no weight"])
def test_only_what_learns_gets_a_gradient(backend, device, learning):
    x = torch.randn(5, 32, device=device, requires_grad=learning != "weight")
    weight = torch.randn(32, device=device, requires_grad=learning == "weight")
    leaf, grad = weight if learning == "weight" else x, torch.randn(5, 32, device=device)
    out, exact = (
        (rms_norm(x), normed(x)) if "no weight" in learning else (rms_norm(x, weight), plain(x, weight))
    )
    out.backward(grad)
    assert [x.grad is not None, weight.grad is not None] == [leaf is x, leaf is weight]
    assert_near([leaf.grad], torch.autograd.grad(exact, leaf, grad), 1e-5)


def test_second_derivatives_and_batched_gradients(backend, device):
    def penalty(norm):
        def function(x, weight):
            (grad,) = torch.autograd.grad(norm(x, weight).sin().sum(), x, create_graph=True)
            return grad

        return function

    inputs = torch.randn(3, 16, device=device), torch.randn(16, device=device)
    exact = results_and_gradients(penalty(plain), inputs, torch.float64)
    assert_near(results_and_gradients(penalty(rms_norm), inputs), exact, 1e-5)
    ours, exact = (torch.autograd.functional.jacobian(f, inputs, vectorize=True) for f in (rms_norm, plain))
    assert_near(ours, exact, 1e-5)


def test_saved_tensors_may_come_back_with_other_strides(backend, device):
    inputs = torch.randn(2, 3, 4, 16, device=device).transpose(1, 2), torch.randn(16, device=device)
    expected = results_and_gradients(rms_norm, inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        assert_near(results_and_gradients(rms_norm, inputs), expected, 1e-6)


def test_the_result_may_be_changed_in_place(backend, device):
    inputs = torch.randn(3, 16, device=device), torch.randn(16, device=device)
    exact = results_and_gradients(lambda x, w: 2 * plain(x, w), inputs, torch.float64)
    assert_near(results_and_gradients(lambda x, w: rms_norm(x, w).mul_(2), inputs), exact, 1e-5)


def test_what_no_kernel_takes_runs_as_the_formula(device, routes):
    rocm_accel.enable(hosts=[], norm="triton")
    x, weight = torch.randn(2, 2**16 + 8, device=device), torch.randn(2**16 + 8, device=device)
    assert_near([rms_norm(x, weight)], [plain(x.double(), weight)], 1e-5)
    assert_near([torch.vmap(rms_norm)(x[:, :8])], [normed(x[:, :8])], 1e-6)
    assert rms_norm(x[:0]).shape == x[:0].shape
    assert rms_norm(x.to("meta")).is_meta
    assert routes.calls("norm") == {"host": 4}
    assert all(
        text in routes.reasons("norm") for text in ("at most 65536", "torch.func", "nothing to compute")
    )


@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_traces_the_formula(device, recorder):
    inputs = torch.randn(3, 16, device=device), torch.randn(16, device=device)
    compiled = torch.compile(lambda x, w: rms_norm(x, w), backend=recorder.backend, fullgraph=True)
    assert_near(results_and_gradients(compiled, inputs), results_and_gradients(plain, inputs), 1e-5)
    assert recorder.count("rsqrt") == 1


@needs_gpu
def test_offsets_past_2_to_the_31(routes):
    rocm_accel.enable(hosts=[], norm="triton")
    x = torch.randn(58300, 36864, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    out = rms_norm(x)
    (grad,) = torch.autograd.grad(out, x, x.detach()[-1:].flip(1).expand_as(x))
    tail = x.detach()[-4:].double().requires_grad_()
    exact = [normed(tail), *torch.autograd.grad(normed(tail), tail, tail[-1:].flip(1).expand_as(tail))]
    assert_near([out[-4:], grad[-4:]], exact, 1e-2)
    assert routes.calls("norm") == {"triton": 1}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1.0],), {}, "x must be a tensor"),
        ((torch.ones(2, dtype=torch.int64),), {}, "x must be float16"),
        ((torch.ones(()),), {}, "it is a scalar"),
        ((torch.ones(2, 4), torch.ones(3)), {}, r"weight has shape \(3,\), but x's rows have 4"),
        ((torch.ones(2, 4), torch.ones(4, device="meta")), {}, "weight is on meta"),
        ((torch.ones(2, 4), 1e-6), {}, "weight must be a tensor"),
        ((torch.ones(2, 4),), {"eps": -1}, "eps must be finite and not negative"),
        ((torch.ones(2, 4),), {"eps": float("nan")}, "eps must be finite"),
        ((torch.ones(2, 4),), {"zero_centered": True}, "zero_centered needs a weight"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rms_norm(*arguments, **options)

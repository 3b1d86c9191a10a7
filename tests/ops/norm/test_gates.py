import pytest
import torch
from torch.nn.functional import silu

import rocm_accel
from rocm_accel import rms_norm
from tests.ops.norm.test_api import LAYOUTS, backend, normed  # noqa: F401
from tests.running.test_edit_watch import checkpointed
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients

on_each_backend = pytest.mark.usefixtures("backend")


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def in_groups(x, size=24):
    return normed(x.unflatten(-1, (-1, size))).flatten(-2)


FORMS = {
    "Qwen3.5": (
        lambda x, w, z: (w * normed(x).to(x.dtype) * silu(wide(z))).to(x.dtype),
        {"cast_first": True},
    ),
    "Kimi": (
        lambda x, w, z: (w * normed(x) * wide(z).sigmoid()).to(x.dtype),
        {"gate_activation": "sigmoid"},
    ),
    "Mamba 2": (
        lambda x, w, z: w * in_groups(x * silu(wide(z))).to(x.dtype),
        {"cast_first": True, "gate_first": True, "group_size": 24},
    ),
    "Falcon-H1": (lambda x, w, z: (w * in_groups(x) * silu(wide(z))).to(x.dtype), {"group_size": 24}),
    "sigmoid first, 1 + weight": (
        lambda x, w, z: ((1 + wide(w)) * normed(x * wide(z).sigmoid())).to(x.dtype),
        {"gate_activation": "sigmoid", "gate_first": True, "zero_centered": True},
    ),
}


def gated(**options):
    return lambda x, weight, gate: rms_norm(x, weight, gate=gate, **options)


def inputs_of(device, *shape):
    torch.manual_seed(0)
    return [torch.randn(size, device=device) for size in (shape, shape[-1:], shape)]


def assert_exact(form, inputs):
    host, options = FORMS[form]
    exact = results_and_gradients(host, inputs, torch.float64)
    assert_near(results_and_gradients(gated(**options), inputs), exact, 1e-5)


@on_each_backend
@pytest.mark.parametrize("in_fp32", [None, 0, 1, 2], ids=["half", "fp32 input", "fp32 weight", "fp32 gate"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_rounds_where_its_model_does(device, form, in_fp32):
    host, options = FORMS[form]
    inputs = [x if n == in_fp32 else x.half() for n, x in enumerate(inputs_of(device, 2, 9, 72))]
    ours, stock = (results_and_gradients(function, inputs) for function in (gated(**options), host))
    assert [y.dtype for y in ours] == [y.dtype for y in stock]
    assert_as_accurate(ours, stock, results_and_gradients(host, inputs, torch.float64))
    assert (~torch.isclose(ours[0], stock[0], rtol=1e-5, atol=0)).float().mean() < 0.01


@on_each_backend
@pytest.mark.parametrize("strided", [0, 2], ids=["input", "gate"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_input_and_the_gate_each_have_their_own_layout(device, layout, strided):
    view = LAYOUTS[layout](inputs_of(device, 2, 5, 4, 24)[2] + 1)
    inputs = inputs_of(device, *view.shape)
    inputs[strided], before = view, view.clone()
    assert_exact("Kimi", inputs)
    assert torch.equal(view, before)


@on_each_backend
@pytest.mark.parametrize("form", ["Mamba 2", "Falcon-H1"])
def test_each_group_s_weight_gradient_adds_up_many_tiles_and_a_partial_one(device, form):
    assert_exact(form, inputs_of(device, 331, 72))


@on_each_backend
def test_groups_without_a_gate_and_a_gate_without_a_weight(device):
    x, weight, gate = inputs_of(device, 5, 48)
    for ours, formula, inputs in (
        (
            lambda x, w: rms_norm(x, w, gate_first=True, group_size=24),
            lambda x, w: w * in_groups(x),
            (x, weight),
        ),
        (lambda x, z: rms_norm(x, gate=z), lambda x, z: normed(x) * silu(z), (x, gate)),
        (lambda x: rms_norm(x, gate=x), lambda x: normed(x) * silu(x), (x,)),
    ):
        exact = results_and_gradients(formula, inputs, torch.float64)
        assert_near(results_and_gradients(ours, inputs), exact, 1e-5)


@on_each_backend
@pytest.mark.parametrize("learning", range(3))
def test_only_the_inputs_are_saved_and_only_what_learns_gets_a_gradient(device, learning):
    (host, options), inputs, saved = FORMS["Mamba 2"], inputs_of(device, 5, 48), []
    leaf, grad = inputs[learning].requires_grad_(), torch.randn(5, 48, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        out = gated(**options)(*inputs)
    assert saved == [x.data_ptr() for x in inputs]
    out.backward(grad)
    assert [x.grad is not None for x in inputs] == [x is leaf for x in inputs]
    assert_near(
        [leaf.grad], torch.autograd.grad(host(*(x.double() for x in inputs)), leaf, grad.double()), 1e-5
    )


@on_each_backend
@pytest.mark.parametrize("form", ["Qwen3.5", "Kimi", "Mamba 2"])
def test_gates_far_from_zero(device, form):
    x, weight, gate = inputs_of(device, 5, 48)
    gate[:, :2] = torch.tensor([-1e4, 200])
    assert_exact(form, [x, weight, gate])


@on_each_backend
@pytest.mark.parametrize("around", [lambda function: function, checkpointed], ids=["plain", "checkpointed"])
def test_an_edit_of_the_gate_is_noticed(device, around):
    def block(x, weight, gate):
        gate = 2 * gate
        return gate.add_(rms_norm(x, weight, gate=gate).sin()).cos()

    with pytest.raises(RuntimeError, match="'norm' kept its input"):
        results_and_gradients(around(block), inputs_of(device, 5, 48))


@on_each_backend
def test_a_gate_from_inference_mode_and_second_derivatives(device):
    x, weight, gate = inputs_of(device, 3, 24)
    with torch.inference_mode():
        frozen = gate.clone()

    def penalty(norm, gate):
        return lambda x, w: torch.autograd.grad(norm(x, w, gate).sin().sum(), x, create_graph=True)[0]

    exact = results_and_gradients(penalty(FORMS["Falcon-H1"][0], gate.double()), (x, weight), torch.float64)
    assert_near(results_and_gradients(penalty(gated(), frozen), (x, weight)), exact, 1e-5)


@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_traces_the_formula(device, recorder):
    (host, options), inputs = FORMS["Mamba 2"], inputs_of(device, 3, 48)
    compiled = torch.compile(gated(**options), backend=recorder.backend, fullgraph=True)
    assert_near(results_and_gradients(compiled, inputs), results_and_gradients(host, inputs), 1e-5)
    assert recorder.count("rsqrt") == 1


@needs_gpu
def test_a_gate_with_offsets_past_2_to_the_31(routes):
    rocm_accel.enable(hosts=[], norm="triton")
    x, weight, dense = (x.bfloat16() for x in inputs_of("cuda", 3, 128))
    gate = x.new_empty(2**31 + 128).as_strided((3, 128), (2**30, 1)).copy_(dense)
    ours, expected = (results_and_gradients(gated(), (x, weight, z)) for z in (gate, dense))
    assert all(map(torch.equal, ours, expected))
    assert routes.calls("norm") == {"triton": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate": 1.0}, "gate must be a tensor"),
        ({"gate": torch.ones(2, 4, dtype=torch.int64)}, "gate must be float16"),
        ({"gate": torch.ones(4)}, r"gate has shape \(4,\), but x has shape \(2, 4\)"),
        ({"gate": torch.ones(2, 4, device="meta")}, "gate is on meta"),
        ({"gate_activation": "gelu"}, "gate_activation must be one of silu, sigmoid, not 'gelu'"),
        ({"gate_first": "false"}, "gate_first must be True or False"),
        ({"group_size": 3}, "group_size is 3, which does not divide x's rows of 4"),
        ({"group_size": 0}, "group_size must be at least 1"),
        ({"group_size": 2.0}, "group_size must be an integer"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rms_norm(torch.ones(2, 4), **options)

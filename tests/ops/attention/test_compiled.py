"""The ops in the ``rocm_accel`` namespace, and the public op that compiles to one."""

import pytest
import torch

import rocm_accel
from rocm_accel.ops.attention.compiled import MASKED, MaskedCall
from rocm_accel.running.custom_op import UNCHOSEN
from rocm_accel.system import devices
from tests.ops.attention.cases import CASES
from tests.support import ATTENTION, assert_near, results_and_gradients, run_python

pytestmark = pytest.mark.usefixtures("fresh_compiler")

OPS = torch.ops.rocm_accel


def tensors(device, *tokens):
    """As a model holds them: transposed, with grouped heads, and values of another width."""
    shapes = ((4, 16), (2, 16), (2, 8))
    values = [torch.randn(*tokens[:-1], heads, tokens[-1], width, device=device) for heads, width in shapes]
    return [x.transpose(-2, -3).requires_grad_() for x in values]


@pytest.mark.parametrize("form", ["packed", "padded", "no plan"])
def test_opcheck_of_masked_attention(device, routes, form):
    index = torch.arange(7, device=device)
    keep = {"padded": torch.stack([index > 1, index < 5]), "no plan": torch.stack([index != 3] * 2)}.get(form)
    parts = (index, keep, torch.stack([index // 3, index // 5]) if form == "packed" else None)
    sinks = None if form == "packed" else torch.randn(4, device=device, requires_grad=True)
    torch.library.opcheck(OPS.read_mask, parts)
    rest = (None, sinks, *parts, OPS.read_mask(*parts), 0.3, 0.0, 2, 0, "direct", 1)
    wanted = [True, True, True, False, sinks is not None, *[False] * 4]
    arguments = ("any", UNCHOSEN, wanted, *tensors(device, 2, 7), *rest)
    torch.library.opcheck(OPS.masked_attention, arguments)
    assert routes.backends("attention") == {"host" if form == "no plan" else ATTENTION}
    with torch.no_grad():
        results = OPS.masked_attention(*arguments)
    plain = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    torch.library.opcheck(OPS.masked_attention_backward, (torch.randn_like(results[0]), results, *plain))


def test_opcheck_of_ranged_attention(device, routes):
    pytest.importorskip("triton")
    rocm_accel.enable(hosts=[], attention="triton")
    index = torch.arange(7, device=device)
    parts = (index, torch.stack([index > 1, index != 3]), None, None, 7, 2, 0)
    torch.library.opcheck(OPS.mask_ranges, parts)
    inputs = [x.detach().half().requires_grad_() for x in tensors(device, 2, 7)]
    rest = (None, None, OPS.mask_ranges(*parts), 0.3, 1.5, 2, 0, False, "direct", 1)
    torch.library.opcheck(
        OPS.ranged_attention, ("any", UNCHOSEN, [*[True] * 3, *[False] * 3], *inputs, *rest)
    )
    assert routes.backends("attention") == {"triton"}


@pytest.mark.parametrize("packed", [False, True])
def test_opcheck_of_attention(device, routes, packed):
    bias = None if packed else torch.randn(2, 4, 7, 7, device=device, requires_grad=True)
    bounds = torch.tensor([0, 2, 2, 7]) if packed else None
    inputs = tensors(device, *[2] * (not packed), 7)
    fields = (*inputs, bias, None, bounds, None, 0.3, 0.0, None, 0, False, "direct", 1)
    torch.library.opcheck(
        OPS.attention, ("any", UNCHOSEN, [True, True, True, not packed, *[False] * 3], *fields)
    )
    assert routes.backends("attention") == {ATTENTION}


@pytest.mark.parametrize("backend", [ATTENTION, "host"])
@pytest.mark.parametrize("name", ["packed-unequal-causal", "tall-causal-top-left", "bias-by-key"])
def test_the_public_op_compiles_whole(device, routes, recorder, name, backend):
    rocm_accel.enable(hosts=[], attention=backend)
    case = CASES[name]._replace(sinks=True)
    inputs = case.inputs(device, torch.float32)
    ours = results_and_gradients(torch.compile(case.ours, backend=recorder.backend, fullgraph=True), inputs)
    assert_near(ours, results_and_gradients(case.formula, inputs, torch.float64), 2e-5)
    assert (routes.calls("attention"), recorder.count("rocm_accel.attention")) == ({backend: 1}, 1)


def test_during_capture_the_op_reads_nothing_and_is_right(monkeypatch, waits, routes):
    index, inputs = torch.arange(7), tensors("cpu", 2, 7)
    parts = (index, torch.stack([index > 1, index < 5]), None)

    def attend(*inputs):
        rest = (None, None, *parts, OPS.read_mask(*parts), 0.3, 0.0, None, 0, "direct", 1)
        return MASKED.run(MaskedCall(*inputs, *rest))

    planned = results_and_gradients(attend, inputs)
    monkeypatch.setattr(devices, "is_stream_capturing", lambda device: True)
    assert_near(results_and_gradients(attend, inputs), planned, 1e-5)
    assert (len(waits), routes.calls("attention")) == (1, {"torch": 1, "host": 1})


def test_a_second_derivative_where_the_compiler_allows_one(routes):
    def attend(x):
        return rocm_accel.attention(x, x, x, causal=True)

    x = torch.randn(1, 3, 1, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(torch.compile(attend, backend="eager", fullgraph=True), x)
    assert routes.backends("attention") == {"torch"}


def test_wrong_bounds_are_an_error_in_a_graph_too():
    x = torch.randn(6, 2, 8)
    attend = torch.compile(lambda bounds: rocm_accel.attention(x, x, x, cu_seqlens_q=bounds), backend="eager")
    with pytest.raises(ValueError, match="cu_seqlens_q must run from 0 to the 6"):
        attend(torch.tensor([0, 9]))


def test_a_first_use_inside_a_graph():
    code = """
        import torch, rocm_accel

        @torch.compile(backend="eager", fullgraph=True)
        def layer(x):
            x = rocm_accel.rope(x, angles=x[0, :, 0])
            return rocm_accel.attention(x, x, x, causal=True)

        layer(torch.ones(1, 3, 2, 8))
        print(rocm_accel.report().to_dict()["routes"][0]["backend"])
    """
    assert run_python(code).stdout == "torch\n"


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_the_bounds_may_be_refilled_before_the_backward_pass(device, routes, compiler):
    def attend(x):
        return rocm_accel.attention(x, x, x, causal=True, cu_seqlens_q=bounds)

    x, bounds = torch.randn(7, 2, 8, device=device, requires_grad=True), torch.tensor([0, 2, 7])
    grad = torch.randn_like(x)
    expected = torch.autograd.grad(attend(x), x, grad)
    out = torch.compile(attend, backend=compiler, fullgraph=True)(x)
    bounds[1] = 5
    assert_near(torch.autograd.grad(out, x, grad), expected, 1e-5)
    assert routes.calls("attention") == {ATTENTION: 2}


def test_an_empty_batch_and_a_transform_compile_whole():
    def loss(x):
        return rocm_accel.attention(x, x, x, causal=True).square().sum()

    assert torch.compile(loss, backend="aot_eager", fullgraph=True)(torch.randn(0, 3, 2, 8)) == 0
    x, gradient = torch.randn(1, 3, 2, 8), torch.func.grad(loss)
    assert_near([torch.compile(gradient, backend="aot_eager", fullgraph=True)(x)], [gradient(x)], 1e-5)

"""The public attention op on torch's real fused kernels: the CPU's, or the GPU's where there is one."""

import pytest
import torch

import rocm_accel
from rocm_accel.ops.attention.backends import aten_tiles
from tests import formulas
from tests.ops.attention.cases import CASES, Case
from tests.support import ATTENTION, assert_as_accurate, assert_near, needs_gpu, results_and_gradients

FP32 = 2e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_grid(device, routes, name, dtype):
    ours, unfused, exact = CASES[name].run(device, dtype)
    if dtype == torch.float32:
        assert_near(ours, exact, FP32)
    elif name == "only-itself":
        # Its query and key gradients are exactly zero, so they have no last place to count in.
        assert_near(ours, exact, torch.finfo(dtype).eps)
    else:
        assert_as_accurate(ours, unfused, exact)
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("name", ["square-window", "wide-causal", "packed-band", "bias-causal"])
def test_several_blocks_of_queries(device, routes, monkeypatch, name):
    monkeypatch.setattr(aten_tiles, "_QUERY_BLOCK", 4)
    ours, _, exact = CASES[name].run(device, torch.float32)
    assert_near(ours, exact, FP32)
    assert routes.backends("attention") == {ATTENTION}


@needs_gpu
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)])
@pytest.mark.parametrize("lengths", [(1500, 1500), ((0, 700, 701, 2000), (0, 900, 1000, 2100))])
def test_training_sizes(device, routes, dims, lengths):
    case = Case(*lengths, (8, 2), dims, sinks=True, options={"causal": True, "window": (300, 0)})
    assert_as_accurate(*case.run(device, torch.bfloat16))
    assert routes.backends("attention") == {ATTENTION}


@pytest.mark.parametrize("sinks", [False, True])
def test_a_row_that_the_bias_empties_gets_zeros(device, routes, sinks):
    case = Case(9, 9, bias=(2, 4, 9, 9), sinks=sinks)
    inputs = case.inputs(device, torch.float32)
    inputs[3][0, 1, 2] = -torch.inf
    ours = results_and_gradients(case.ours, inputs)
    assert_near(ours, results_and_gradients(case.formula, inputs, torch.float64), FP32)
    assert not ours[0][0, 2, 1].any()
    assert routes.backends("attention") == {ATTENTION}


@pytest.mark.parametrize("sinks", [False, True])
def test_a_bias_that_shifts_whole_rows_learns_only_against_sinks(device, sinks):
    case = Case(9, 9, bias=(9, 1), sinks=sinks)
    inputs = case.inputs(device, torch.float32)
    inputs[3][2] = -torch.inf
    ours = results_and_gradients(case.ours, inputs)
    assert_near(ours, results_and_gradients(case.formula, inputs, torch.float64), FP32)
    assert bool(ours[4].any()) == sinks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_strides(device, routes, dtype):
    def split(function):
        return lambda fused, values: function(
            fused[..., 1:33], fused[:, :, :2, 40::2], values.transpose(1, 2), causal=True
        ).sum(-1)

    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in ((2, 11, 4, 104), (2, 2, 11, 32))]
    before = [x.clone() for x in inputs]
    ours = results_and_gradients(split(rocm_accel.attention), inputs)
    exact = results_and_gradients(split(formulas.attend), inputs, torch.float64)
    assert_near(ours, exact, max(FP32, 2 * torch.finfo(dtype).eps))
    assert all(map(torch.equal, inputs, before))
    assert routes.backends("attention") == {ATTENTION}


def test_jagged_nested_tensors(device, routes):
    case = CASES["packed-unequal-causal"]
    bounds = [torch.tensor(b, device=device) for b in (case.queries, case.keys, case.keys)]

    def nested(*values):
        out = rocm_accel.attention(*map(torch.nested.nested_tensor_from_jagged, values, bounds), causal=True)
        assert out.offsets() is bounds[0]
        return out.values()

    inputs = case.inputs(device, torch.float32)
    assert_near(
        results_and_gradients(nested, inputs),
        results_and_gradients(case.formula, inputs, torch.float64),
        FP32,
    )
    assert routes.backends("attention") == {ATTENTION}


def test_nested_tensors_with_gaps(device):
    padded, lengths = torch.randn(2, 6, 2, 8, device=device), torch.tensor([3, 5], device=device)
    x = torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged)
    for row, length, out in zip(padded, lengths, rocm_accel.attention(x, x, x).unbind(), strict=True):
        assert_near([out], formulas.attend(*[row[None, :length].double()] * 3), FP32)


def test_edited_bounds_are_read_again(device):
    q, k, v = torch.randn(3, 8, 2, 8, device=device)
    bounds = torch.tensor([0, 3, 8], device=device)
    for middle in (3, 5):
        bounds.data[1] = middle
        exact = formulas.attend_packed(q.double(), k.double(), v.double(), *[(0, middle, 8)] * 2)
        assert_near([rocm_accel.attention(q, k, v, cu_seqlens_q=bounds)], [exact], FP32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_dropout_drops_the_same_weights_in_both_directions(device, routes, dtype, packed):
    q, k = (
        torch.randn(1, 32, 4, 32, device=device, dtype=dtype),
        torch.randn(1, 32, 2, 32, device=device, dtype=dtype),
    )
    # With the identity as values, the output is the matrix of weights.
    v = torch.eye(32, device=device, dtype=dtype)[None, :, None].repeat(1, 1, 2, 1)
    sinks = torch.randn(4, device=device, dtype=dtype)

    def ours(q, k, v, sinks):
        options = {"causal": True, "sinks": sinks, "dropout": 0.25}
        if packed:
            return rocm_accel.attention(q[0], k[0], v[0], cu_seqlens_q=torch.tensor([0, 32]), **options)[None]
        return rocm_accel.attention(q, k, v, **options)

    actual = results_and_gradients(ours, (q, k, v, sinks))
    kept = actual[0] != 0

    def formula(q, k, values, sinks):
        weights = formulas.attend(q, k, v.double(), causal=True, sinks=sinks) * kept / 0.75
        return torch.einsum("bqhk,bkhd->bqhd", weights, values.repeat_interleave(2, 2))

    exact = results_and_gradients(formula, (q, k, v, sinks), torch.float64)
    assert_near(actual, exact, max(FP32, 4 * torch.finfo(dtype).eps))
    assert 0.70 < kept.sum() / (4 * 32 * 33 / 2) < 0.80
    assert routes.backends("attention") == {"host" if device.type == "cpu" else ATTENTION}
    assert device.type != "cpu" or "torch: does not take dropout" in routes.reasons("attention")


@pytest.mark.parametrize("name", ["tall-sinks", "packed-unequal-window-top-left", "bias-tall"])
def test_second_derivatives(device, routes, name):
    def gradients(function):
        return lambda *xs: torch.autograd.grad(function(*xs).square().sum(), xs, create_graph=True)

    case = CASES[name]
    inputs = case.inputs(device, torch.float32)
    exact = results_and_gradients(gradients(case.formula), inputs, torch.float64)
    assert_near(results_and_gradients(gradients(case.ours), inputs), exact, FP32)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_vectorised_jacobian_through_both_ops(device, routes):
    x, angles = torch.randn(1, 3, 1, 8, device=device), torch.randn(3, 8, device=device)

    def formula(x):
        return formulas.attend(
            formulas.rotate(x, angles.cos()[:, None], angles.sin()[:, None]), x, x, causal=True
        )

    def ours(x):
        return rocm_accel.attention(rocm_accel.rope(x, angles=angles), x, x, causal=True)

    jacobian = torch.autograd.functional.jacobian
    assert_near([jacobian(ours, x, vectorize=True)], [jacobian(formula, x.double())], FP32)
    assert "host" not in routes.backends("rope") | routes.backends("attention")


def test_packed_input_cannot_be_captured(monkeypatch):
    monkeypatch.setattr("rocm_accel.system.devices.is_stream_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="a captured graph would keep"):
        rocm_accel.attention(**PACKED, cu_seqlens_q=torch.tensor([0, 6]))


def test_autocast(device, routes):
    q, k, v = torch.randn(3, 1, 9, 2, 16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        out = rocm_accel.attention(q, k, v.bfloat16(), causal=True)
    assert torch.equal(out, rocm_accel.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=True))
    assert routes.calls("attention") == {ATTENTION: 2}


@pytest.mark.parametrize("name", ["tall-causal", "packed-unequal-window-top-left", "bias-by-key"])
def test_plain_pytorch_stands_in_for_the_host(device, routes, name):
    rocm_accel.enable(hosts=[], attention="host", strict=True)
    ours, _, exact = CASES[name].run(device, torch.float64)
    assert_near(ours, exact, 1e-12)
    assert routes.backends("attention") == {"host"}


@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0)])
def test_empty_input(device, queries, keys):
    ours, _, exact = Case(queries, keys).run(device, torch.float32)
    assert_near(ours, exact, 0)


def test_with_dropout_it_runs_between_two_graphs(routes):
    x = torch.randn(1, 5, 2, 8)
    out = torch.compile(lambda: rocm_accel.attention(x, x, x, dropout=1e-9), backend="eager")()
    assert_near([out], [rocm_accel.attention(x, x, x)], FP32)
    assert routes.calls("attention") == {"host": 1, "torch": 1}


PACKED = {name: torch.zeros(6, 2, 8) for name in "qkv"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": None}, "k must be a tensor"),
        ({"v": torch.zeros(2, 6, 2, 8).half()}, "v is torch.float16"),
        ({"v": torch.zeros(2, 6, 2, 8, device="meta")}, "v is on meta"),
        ({"k": torch.zeros(1, 6, 2, 8)}, "k .* must have the batch and channels"),
        ({"k": torch.zeros(2, 6, 3, 8)}, "k has 3 heads"),
        ({"v": torch.zeros(2, 5, 2, 8)}, "v .* only in its channels"),
        ({"align": "left"}, "align must be one of"),
        ({"window": 3}, "window must be a pair"),
        ({"window": (-1, 0)}, "None is unbounded"),
        ({"dropout": 1.0}, "dropout must be"),
        ({"sinks": torch.zeros(3)}, "sinks must have one logit"),
        ({"bias": torch.zeros(5, 6)}, "bias .* does not broadcast"),
        ({"bias": torch.zeros(6, 6).double()}, "bias is torch.float64, but the kernels read it as"),
        ({"bias": torch.ones(6, 6, dtype=torch.bool)}, "bias must be float"),
        ({"cu_seqlens_q": torch.tensor([0, 6])}, r"q must be \[tokens"),
        ({"cu_seqlens_k": torch.tensor([0, 6])}, "cu_seqlens_k needs cu_seqlens_q"),
        ({**PACKED, "cu_seqlens_q": torch.tensor([0, 9])}, "cu_seqlens_q must run from 0 to the 6"),
        ({**PACKED, "cu_seqlens_q": torch.tensor([0, 7, 6])}, "cu_seqlens_q must not decrease"),
        ({**PACKED, "cu_seqlens_q": [0, 6]}, "cu_seqlens_q must be an int32"),
        (
            {**PACKED, "cu_seqlens_q": torch.tensor([0, 6]), "cu_seqlens_k": torch.tensor([0, 2, 6])},
            "bounds 1 seq",
        ),
        ({**PACKED, "cu_seqlens_q": torch.tensor([0, 6]), "bias": torch.zeros(6, 6)}, "bias cannot be given"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rocm_accel.attention(**{**{name: torch.zeros(2, 6, 2, 8) for name in "qkv"}, **change})


@pytest.mark.parametrize(("layout", "order"), [("bhsd", (0, 1, 2, 3)), ("sbhd", (2, 0, 1, 3))])
def test_other_layouts_replace_sdpa(routes, layout, order):
    inputs = [torch.randn(2, heads, length, 8) for heads, length in ((4, 5), (2, 7), (2, 7))]

    def ours(*tensors):
        given = (x.permute(order) for x in tensors)
        out = rocm_accel.attention(*given, causal=True, align="top_left", layout=layout)
        return out.permute([order.index(axis) for axis in range(4)])

    def sdpa(*tensors):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)

    assert_near(results_and_gradients(ours, inputs), results_and_gradients(sdpa, inputs, torch.float64), 1e-5)
    assert routes.calls("attention") == {"torch": 1}


@pytest.mark.parametrize(("layout", "message"), [("bhsd", "must have 4 axes"), ("BHSD", "layout")])
def test_a_layout_that_does_not_fit_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        rocm_accel.attention(*torch.randn(3, 5, 2, 8), layout=layout)

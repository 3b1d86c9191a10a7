import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import rocm_accel
from tests.adapters.torch.calls import ATTENTION, compare, inputs, on_math, sdpa
from tests.support import assert_near, needs_gpu, results_and_gradients

SHAPES = {
    "two axes": ((24, 16), (40, 16), None, {}),
    "five axes": ((2, 2, 2, 24, 16), None, None, {}),
    "causal": ((1, 2, 2, 24, 16), None, None, {"is_causal": True}),
    "causal, more keys": ((1, 2, 2, 24, 16), (1, 2, 2, 40, 16), None, {"is_causal": True}),
    "causal, more queries": ((1, 2, 2, 40, 16), (1, 2, 2, 24, 16), None, {"is_causal": True}),
    "causal, one query": ((1, 2, 2, 1, 16), (1, 2, 2, 24, 16), None, {"is_causal": True}),
    "grouped": ((1, 2, 4, 24, 16), (1, 2, 2, 24, 16), None, {"enable_gqa": True, "scale": 0.3}),
    "one key head": ((1, 2, 4, 24, 16), (1, 2, 1, 24, 16), None, {}),
    "broadcast batch": ((1, 2, 2, 24, 16), (3, 1, 2, 24, 16), None, {}),
    "narrow values": ((1, 2, 2, 24, 32), None, (1, 2, 2, 24, 16), {}),
}


def masks(device):
    query, key = torch.arange(24, device=device)[:, None], torch.arange(24, device=device)
    lengths = torch.tensor([24, 15], device=device)[:, None, None, None]
    causal, right, left = key <= query, key < lengths, key >= 24 - lengths

    def additive(seen, hidden):
        return torch.zeros(seen.shape, device=device, dtype=torch.float16).masked_fill(~seen, hidden)

    ranges = {
        "right padding": right,
        "holes": right & (key % 5 != 2),
        "padding copied for each head": right.repeat(1, 4, 1, 1),
        "causal": causal,
        "left padding, with queries that see nothing": causal & left,
        "padded queries": right & (query < lengths),
        "documents": causal & (key // 7 == query // 7),
        "window": (key - query).abs() < 4,
        "-inf": additive(causal & right, -torch.inf),
        "lowest float": additive(causal & right, torch.finfo(torch.float16).min),
    }
    others = {
        "random": torch.rand(2, 1, 24, 24, device=device) < 0.7,
        "one for each head": key < torch.arange(20, 24, device=device)[:, None, None],
        "ranges that move back": causal.flip(0),
        "a query in the middle that sees nothing": causal & (query != 5),
        "numbers": torch.randn(24, 24, device=device).half(),
        "a small penalty": additive(causal, -3.0),
    }
    return ranges, others


RANGES, OTHERS = map(list, masks("cpu"))


def with_mask(mask):
    return lambda q, k, v: on_math(q, k, v, mask if mask.dtype == torch.bool else mask.to(q.dtype))


@pytest.mark.parametrize("backend", [ATTENTION, "triton"])
@pytest.mark.parametrize("name", SHAPES)
def test_a_math_call_is_routed(device, routes, request, name, backend):
    if backend == "triton":
        request.getfixturevalue("own_attention")
    *shapes, options = SHAPES[name]
    ours, stock = compare(lambda *qkv: sdpa(*qkv, **options), inputs(device, *shapes), strict=True)
    assert ours[0].is_contiguous() == stock[0].is_contiguous()
    # On ROCm, AOTriton comes before our kernel.
    assert routes.calls("attention") in ({backend: 1}, {"aotriton": 1})


@pytest.mark.parametrize("name", RANGES)
def test_our_kernel_takes_a_mask_that_is_made_of_ranges(device, routes, own_attention, name):
    compare(with_mask(masks(device)[0][name]), inputs(device))
    assert routes.calls("attention") == {"triton": 1}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_mask_is_a_bias(device, routes, own_attention, name):
    compare(with_mask(masks(device)[1][name]), inputs(device))
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("keys", [6, 40])
@pytest.mark.parametrize("fault", ["query", "keys", "one key", "NaN in the mask", "inf in the mask"])
def test_a_nan_is_not_hidden(device, routes, fault, keys, dtype):
    query, key, _ = tensors = inputs(device, key=(2, 4, keys, 16), dtype=dtype)
    mask = torch.randn(24, keys, device=device, dtype=dtype)
    # This query sees no key, and keeps its zeros.
    mask[3] = -torch.inf
    spoilt = {"query": query[0, 1, 2], "keys": key[1, 0], "one key": key[1, 0, 0]}.get(fault, mask[1, :1])
    spoilt.fill_(torch.inf if fault in ("one key", "inf in the mask") else torch.nan)
    attend = with_mask(mask) if "mask" in fault else on_math
    stock = results_and_gradients(attend, tensors)
    for named in (None, ATTENTION):
        rocm_accel.enable(anywhere=True, attention=named)
        routes.reset()
        ours = results_and_gradients(attend, tensors)
        assert routes.backends("attention") - {"host"}
        torch.testing.assert_close(ours[0], stock[0], rtol=0, atol=0.01, equal_nan=True)
        assert not all(gradient.isfinite().all() for gradient in ours[1:])


def test_scores_that_overflow_give_nan(routes):
    query, key, value = inputs("cpu", key=(2, 4, 4, 16), dtype=torch.float32)
    query[:, :, 1], key[..., 0], key[..., 1] = 1e30, 1e30, -1e30
    stock = on_math(query, key, value)
    rocm_accel.enable(anywhere=True)
    assert stock[:, :, 1].isnan().all()
    assert torch.equal(on_math(query, key, value).isnan(), stock.isnan())
    assert routes.calls("attention") == {"torch": 1}


def test_keys_of_nan_behind_an_infinite_one_give_nan(routes):
    query, key, value = inputs("cpu", key=(2, 2, 4, 16), dtype=torch.float32)
    query[..., 0], key[0, 1, 0, 0], key[0, 1, 1:] = 1, -torch.inf, torch.nan
    stock = on_math(query, key, value, enable_gqa=True)
    rocm_accel.enable(anywhere=True)
    assert stock[0, 2:].isnan().all()
    torch.testing.assert_close(on_math(query, key, value, enable_gqa=True), stock, equal_nan=True)
    assert routes.calls("attention") == {"torch": 1}


def test_a_learned_bias_of_zeros_gets_its_gradient(device, routes, own_attention):
    compare(on_math, [*inputs(device), torch.zeros(4, 24, 24, device=device, dtype=torch.float16)])
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize(
    ("value", "dtype", "reason"),
    [
        (-65504.0, torch.float16, "large finite number"),
        (1e-3, torch.float32, "cannot hold the mask's values"),
    ],
)
def test_a_mask_that_no_kernel_gets_right_stays(device, routes, own_attention, value, dtype, reason):
    tensors, mask = inputs(device), torch.zeros(24, 24, device=device, dtype=dtype)
    mask[3] = value
    stock = on_math(*tensors, mask)
    rocm_accel.enable(anywhere=True)
    assert torch.equal(on_math(*tensors, mask), stock)
    assert reason in routes.reasons("attention")


@needs_gpu
def test_a_small_call_stays(device, routes, least_elements):
    least_elements(2 * 4 * 24 * (24 + 16) + 1)
    compare(with_mask(masks(device)[0]["causal"]), inputs(device), strict=True)
    assert "too small" in routes.reasons("attention")


@needs_gpu
def test_dropout_keeps_the_mean(device, routes):
    query, key, _ = inputs(device, (2, 4, 256, 16))
    rocm_accel.enable(anywhere=True)
    out = on_math(query * 0, key, torch.ones_like(key), dropout_p=0.5).float()
    assert (out.mean().item(), out.std().item()) == pytest.approx((1, 1 / 16), abs=0.01)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_call_that_torch_fuses_runs_none_of_our_code(device, routes):
    ours, stock = compare(sdpa, inputs(device))
    assert torch.equal(ours[0], stock[0])
    assert routes.calls("attention") == {}


@pytest.mark.parametrize("mask", [None, "right padding", "random"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_a_named_back_end_takes_fused_calls_and_keeps_their_strides(device, routes, order, mask):
    tensors = [
        torch.empty_permuted(x.shape, order, dtype=x.dtype, device=device).copy_(x) for x in inputs(device)
    ]
    mask = {None: None, **masks(device)[0], **masks(device)[1]}[mask]
    ours, stock = compare(lambda *qkv: sdpa(*qkv, mask), tensors, attention=f"triton,{ATTENTION}")
    assert ours[0].stride() == stock[0].stride()
    assert routes.calls("attention") == {ATTENTION if mask is not None and mask.shape[2] > 1 else "triton": 1}


@pytest.mark.parametrize("named", [None, ATTENTION])
@pytest.mark.parametrize(
    "choose",
    [
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
        lambda: sdpa_kernel(
            [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True
        ),
    ],
)
def test_the_user_s_choice_of_kernel_stands(device, routes, choose, named):
    with choose():
        ours, stock = compare(on_math, inputs(device), attention=named, strict=True)
    assert all(map(torch.equal, ours, stock))
    assert "has been chosen" in routes.reasons("attention")


def test_only_amd_gpus_are_routed_by_default(routes):
    compare(on_math, inputs("cpu"), anywhere=False)
    assert "not an AMD GPU" in routes.reasons("attention")


def test_a_radeon_without_aotriton_gets_our_kernel(routes, rocm, own_attention, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("our kernel runs on CPU tensors only in Triton's interpreter")
    rocm("2.13")
    monkeypatch.setattr("rocm_accel.system.devices.architecture", lambda device: "gfx1030")
    compare(lambda *qkv: on_math(*qkv, is_causal=True), inputs("cpu"), anywhere=False)
    assert routes.calls("attention") == {"triton": 1}


@pytest.mark.parametrize("named", [None, ATTENTION])
@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: on_math(q, k[:, :2], v[:, :2]),
        lambda q, k, v: on_math(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda q, k, v: on_math(q, k[..., :8], v),
        lambda q, k, v: on_math(q, k, v[:, :, :5]),
        lambda q, k, v: on_math(q, k.float(), v),
        lambda q, k, v: on_math(q, k, v, q.new_zeros(24, 24), is_causal=True),
        lambda q, k, v: on_math(q, k, v, q.new_zeros(3, 24, 24)),
        lambda q, k, v: on_math(q, k, v, q.new_zeros(24, 24).int()),
        lambda q, k, v: on_math(q, k, v, dropout_p=1.5),
        lambda q, k, v: sdpa(q[0, 0], k[0, 0], v[0, 0], enable_gqa=True),
    ],
)
def test_a_bad_call_raises_torch_s_error(device, call, named):
    tensors = inputs(device)
    with pytest.raises((RuntimeError, IndexError)) as stock:
        call(*tensors)
    rocm_accel.enable(anywhere=True, strict=True, attention=named)
    with pytest.raises(stock.type) as ours:
        call(*tensors)
    assert str(ours.value) == str(stock.value)


def test_strict_raises_where_no_back_end_takes_the_call(device):
    rocm_accel.enable(anywhere=True, strict=True, attention="triton")
    with pytest.raises(RuntimeError, match=r"no back end can serve this attention call \(torch\)"):
        on_math(*inputs(device, dtype=torch.float32))


@pytest.mark.parametrize("named", [None, ATTENTION])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_and_under_autocast(device, routes, mode, named):
    tensors = [x.requires_grad_() for x in inputs(device, dtype=torch.float32)]
    with mode(), torch.autocast(device.type, torch.bfloat16):
        stock = on_math(*tensors)
        rocm_accel.enable(anywhere=True, attention=named)
        ours = on_math(*tensors)
    assert (ours.dtype, ours.requires_grad, ours.is_inference()) == (stock.dtype, False, stock.is_inference())
    assert_near([ours], [stock], 2**-7)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_second_derivative_and_an_edit_of_the_result(device, routes):
    def penalty(*qkv):
        out = on_math(*qkv, is_causal=True).mul_(2)
        return torch.autograd.grad(out.square().sum(), qkv[0], create_graph=True)

    tensors = inputs(device, dtype=torch.float32)
    exact = results_and_gradients(penalty, tensors, torch.float64)
    rocm_accel.enable(anywhere=True)
    assert_near(results_and_gradients(penalty, tensors), exact, 1e-4)
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("has_mask", [False, True])
def test_inputs_may_be_edited_afterwards_in_a_checkpoint(device, routes, has_mask):
    def block(x):
        x, mask = x * 1, x.detach()[0, 0, :, :1].repeat(1, 24) * x.detach()[0, 0, :, 0] if has_mask else None
        x += on_math(x, x, x, mask)
        if has_mask:
            mask.neg_()
        return x * x

    # In fp32 and better, stock does save the values.
    tensors, run = inputs(device)[:1], functools.partial(checkpoint, block, use_reentrant=False)
    stock = results_and_gradients(run, tensors)
    rocm_accel.enable(anywhere=True)
    assert_near(results_and_gradients(run, tensors), stock, 4e-3)
    assert routes.backends("attention") == {ATTENTION}


def test_keys_and_a_mask_from_inference_mode(device, routes):
    query, *others = inputs(device)
    with torch.inference_mode():
        others = [x * 1 for x in (*others, masks(device)[1]["numbers"])]
    stock = results_and_gradients(lambda q: on_math(q, *others), [query])
    rocm_accel.enable(anywhere=True)
    assert_near(results_and_gradients(lambda q: on_math(q, *others), [query]), stock, 2e-3)
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("shape", [(2, 4, 24, 16), (1, 2, 4, 24, 16)])
def test_the_result_is_no_view(device, routes, shape):
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    assert sdpa(*inputs(device, shape))._base is None
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_learned_mask_in_fp32_stays(device, routes):
    mask = torch.zeros(24, 24, device=device, requires_grad=True)
    rocm_accel.enable(anywhere=True)
    on_math(*inputs(device), mask)
    assert routes.calls("attention") == {"host": 1}


def test_a_direct_caller_of_the_math_kernel_gets_its_weights(device, routes):
    math = torch.ops.aten._scaled_dot_product_attention_math
    compare(lambda *qkv: [x * 1 for x in math(*qkv)], inputs(device, (1, 2, 2, 24, 16)))
    assert routes.calls("attention") == {ATTENTION: 1}
    compare(math, inputs(device))
    assert "called by name" in routes.reasons("attention")


def test_those_weights_are_not_computed_from_an_edited_query(device):
    tensors = inputs(device, (1, 2, 2, 24, 16))
    rocm_accel.enable(anywhere=True)
    _, weights = torch.ops.aten._scaled_dot_product_attention_math(*tensors)
    tensors[0].neg_()
    with pytest.raises(RuntimeError, match="an input was edited"):
        weights.sum()


def test_lazy_zeros_get_torch_s_code(device, routes):
    query, *others = inputs(device, (1, 2, 2, 24, 16))
    query = torch._efficientzerotensor(query.shape, dtype=query.dtype, device=device)
    stock = sdpa(query, *others)
    rocm_accel.enable(anywhere=True)
    assert torch.equal(sdpa(query, *others), stock)
    assert routes.calls("attention") == {}


def test_a_causal_bias_of_torch_s(device, routes, own_attention):
    tensors = inputs(device, (2, 4, 8, 16), (2, 4, 24, 16))
    compare(lambda *qkv: sdpa(*qkv, causal_lower_right(8, 24)), tensors, attention="triton")
    # On a GPU, torch calls its flash op directly.
    assert routes.calls("attention") == ({"triton": 1} if device.type == "cpu" else {})

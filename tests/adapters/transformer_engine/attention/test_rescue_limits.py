"""Where a rescue would change what TE's unfused path computes, and what may happen around one."""

import contextlib

import pytest
import torch
import transformer_engine.pytorch.distributed as te_distributed
from transformer_engine.pytorch.utils import SplitAlongDim

import rocm_accel
from tests.adapters.transformer_engine.layers import HEADS, Case, assert_rounding_only
from tests.support import ATTENTION, Scaling, assert_near, results_and_gradients

TOKEN = torch.arange(12)
PADDED = Case(mask="padding", lengths=((12,) * 3,) * 2)


def test_a_mask_beside_a_causal_type(fork, device, routes):
    case, layer = Case(), Case().layer()
    inputs = case.inputs(device)
    causal, documents = TOKEN[:, None] < TOKEN, TOKEN[:, None] // 4 != TOKEN // 4
    masks = [mask.to(device).expand(3, 1, 12, 12) for mask in (causal, documents, causal)]
    stock = [case.results(inputs, layer, attention_mask=mask) for mask in masks]
    rocm_accel.enable(anywhere=True)
    for mask, expected, backend in zip(masks, stock, (ATTENTION, "host", ATTENTION), strict=True):
        routes.reset()
        assert_rounding_only(case.results(inputs, layer, attention_mask=mask), expected)
        assert routes.calls("attention") == {backend: 1}


def test_a_mask_that_is_refilled_between_passes_without_a_new_version(fork, device, routes):
    case, layer = Case(), Case().layer()
    inputs, mask = case.inputs(device), (TOKEN[:, None] < TOKEN).to(device).repeat(3, 1, 1, 1)
    documents = (TOKEN[:, None] // 4 != TOKEN // 4).to(device).expand_as(mask)
    stock = case.results(inputs, layer, attention_mask=documents)
    rocm_accel.enable(anywhere=True)
    case.results(inputs, layer, attention_mask=mask)
    mask.data.copy_(documents)
    assert_rounding_only(case.results(inputs, layer, attention_mask=mask), stock)
    assert routes.calls("attention") == {ATTENTION: 1, "host": 1}


def test_a_mask_beside_bounds(fork, device, routes):
    inputs, masks = PADDED.inputs(device), ((TOKEN >= 8).to(device).expand(3, 1, 1, 12),) * 2
    stock = PADDED.results(inputs, attention_mask=masks)
    rocm_accel.enable(anywhere=True)
    assert all(map(torch.equal, PADDED.results(inputs, attention_mask=masks), stock))
    assert "both given" in routes.reasons("attention")


def test_a_bias_that_hides_a_whole_row_with_a_finite_number(fork, device, routes):
    case = Case(bias=(3, 1), dtype=torch.bfloat16)
    inputs = case.inputs(device)
    inputs[3][0, :, :, :4] = -1e9
    stock = case.results(inputs)
    rocm_accel.enable(anywhere=True)
    assert all(map(torch.equal, case.results(inputs), stock))
    assert "use -inf" in routes.reasons("attention")


@pytest.mark.parametrize(
    "case",
    [
        Case(),
        Case("sbhd", "padding_causal", lengths=((12, 5, 8),) * 2, bias=(1, HEADS)),
        Case("thd", "padding_causal", lengths=((12, 5, 8),) * 2, gap=2, softmax="learnable"),
    ],
)
def test_a_second_derivative(fork, device, routes, case):
    def gradients(function):
        def run(*xs):
            # A fixed gradient, since TE 2.21 lets no backward pass through a layer twice.
            out = function(*xs)
            grad_out = torch.randint(-2, 3, out.shape, generator=torch.Generator().manual_seed(0)).to(out)
            return torch.autograd.grad(out, xs, grad_out, create_graph=True)

        return run

    inputs, layer = case.inputs(device), case.layer()
    rocm_accel.enable(anywhere=True)
    ours = results_and_gradients(gradients(lambda *xs: case.run(layer, *xs)), inputs)
    assert_near(ours, results_and_gradients(gradients(case.exact), inputs, torch.float64), 2**-8)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_second_derivative_through_te_s_split(fork, device, routes):
    case = Case(key_heads=HEADS, window=(3, 0))
    layer, grad_out = case.layer(), torch.randint(-2, 3, (3, 12, 64), device=device)

    def gradient(split, attend):
        def run(qkv):
            out = attend(*(x.squeeze(2) for x in split(qkv * 1, 2, [1, 1, 1])))
            return torch.autograd.grad(out, qkv, grad_out.to(out), create_graph=True)

        return run

    inputs = [torch.stack(case.inputs(device), 2)]
    plain = gradient(lambda x, axis, sizes: x.split(sizes, axis), case.exact)
    rocm_accel.enable(anywhere=True)
    ours = results_and_gradients(gradient(SplitAlongDim.apply, layer), inputs)
    assert_near(ours, results_and_gradients(plain, inputs, torch.float64), 2**-8)
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("through_data", [False, True])
def test_the_output_may_be_edited_in_place(fork, device, routes, through_data):
    def editing(function):
        def run(*inputs):
            out = function(*inputs).contiguous()
            (out.data if through_data else out).mul_(0.5)
            return out

        return run

    inputs = Case().inputs(device)
    rocm_accel.enable(anywhere=True)
    exact = results_and_gradients(editing(Case().exact), inputs, torch.float64)
    assert_near(results_and_gradients(editing(Case().layer()), inputs), exact, 2**-8)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_user_s_mode_sees_the_unfused_path(fork, device, routes):
    def results(mode):
        with mode:
            return Case().results(inputs, layer)

    inputs, layer = Case().inputs(device), Case().layer()
    modes = [contextlib.nullcontext(), Scaling(torch.ops.aten.bmm)] * 2
    stock = [results(mode) for mode in modes]
    rocm_accel.enable(anywhere=True)
    for mode, expected, backend in zip(modes, stock, [ATTENTION, "host"] * 2, strict=True):
        routes.reset()
        assert_rounding_only(results(mode), expected)
        assert routes.calls("attention") == {backend: 1}
    assert "Scaling is active" in routes.reasons("attention")


def test_a_mode_around_the_backward_alone_sees_its_products(fork, device, routes):
    def run(*inputs):
        out = Case().layer()(*inputs)
        stack.enter_context(mode)
        return out

    inputs, mode = Case().inputs(device), Scaling()
    rocm_accel.enable(anywhere=True)
    with contextlib.ExitStack() as stack:
        ours = results_and_gradients(run, inputs)
    assert_rounding_only(ours, Case().exact_results(inputs))
    assert torch.ops.aten.bmm in mode.seen
    assert routes.calls("attention") == {ATTENTION: 1}


def test_enabling_again_between_the_passes(fork, device, routes):
    def run(*inputs):
        out = Case().layer()(*inputs)
        rocm_accel.enable(anywhere=True, rope="host")
        return out

    inputs = Case().inputs(device)
    rocm_accel.enable(anywhere=True)
    assert_rounding_only(results_and_gradients(run, inputs), Case().exact_results(inputs))
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_checkpointed_rescue_beside_a_layer_that_te_fuses(fork, device, routes, monkeypatch):
    if device.type == "cpu":
        for name in ("_get_cuda_rng_state", "_set_cuda_rng_state"):
            monkeypatch.setattr(te_distributed, name, lambda *args, **kwargs: None)
    rescued, fused = Case(key_heads=HEADS, queries=8), Case(key_heads=HEADS)
    inputs = [x.requires_grad_() for x in rescued.inputs(device)]
    others = [x.requires_grad_() for x in fused.inputs(device)]
    rocm_accel.enable(anywhere=True)
    out = rescued.layer()(*inputs, checkpoint_core_attention=True)
    other = fused.layer()(*others, checkpoint_core_attention=True)
    grad = torch.randn_like(out)
    torch.autograd.backward([out, other], [grad, torch.ones_like(other)])
    leaves = [x.detach().double().requires_grad_() for x in inputs]
    exact = torch.autograd.grad(rescued.exact(*leaves), leaves, grad.double())
    assert_rounding_only([x.grad for x in inputs], exact)
    assert ATTENTION in routes.backends("attention")

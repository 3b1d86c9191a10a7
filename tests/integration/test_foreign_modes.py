"""A mode of the user's may change values, so no kernel of ours may run behind its back."""

import contextlib

import pytest
import torch
from transformers.models.llama import modeling_llama

import rocm_accel
from tests.adapters.transformers.models import batch, build
from tests.ops.experts import calls
from tests.support import ATTENTION, Scaling, assert_near

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


def gradients(function, inputs, mode):
    """Only the backward pass is under the mode."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    with mode:
        return torch.autograd.grad(out, leaves, grad)


def assert_mode_is_seen(function, formula, inputs, *ops, tolerance=1e-5):
    expected = gradients(formula, [x.double() for x in inputs], Scaling(*ops))
    assert_near(gradients(function, inputs, Scaling(*ops)), expected, tolerance)
    assert not all(map(torch.allclose, gradients(formula, [x.double() for x in inputs], Scaling()), expected))


def test_the_backward_of_a_gated_activation(device, routes):
    rocm_accel.enable(hosts=[], glu="triton")
    inputs, formula = torch.randn(2, 5, 16, device=device), lambda x, y: torch.nn.functional.silu(x) * y
    assert_mode_is_seen(rocm_accel.glu, formula, inputs, aten.silu_backward)
    assert routes.calls("glu") == {"triton": 1}


def test_the_backward_of_rope_on_a_first_and_a_repeated_call(device, routes):
    def rotate(q, k):
        return torch.stack(modeling_llama.apply_rotary_pos_emb(q, k, cos, sin))

    inputs, (cos, sin) = torch.randn(2, 1, 2, 5, 8, device=device), torch.randn(2, 1, 5, 8, device=device)
    modes = Scaling(aten.mul), contextlib.nullcontext(), Scaling(aten.mul)
    stock = [x for mode in modes for x in gradients(rotate, inputs, mode)]
    rocm_accel.enable(anywhere=True, rope="triton")
    assert_near([x for mode in modes for x in gradients(rotate, inputs, mode)], stock, 1e-5)
    assert routes.calls("rope") == {"triton": 3}


def test_the_backward_of_the_experts(device, routes):
    rocm_accel.enable(hosts=[], experts="triton")
    index = calls.random_index(device)
    ops = aten.silu_backward, aten.sigmoid_backward
    assert_mode_is_seen(calls.ours(index), calls.formula(index), calls.random_tensors(index), *ops)
    assert routes.calls("experts") == {"triton": 1}


def test_the_backward_of_attention_that_is_no_op_of_torch_s(device, routes, aiter_triton, no_child_trial):
    def formula(q, k, v):
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v)

    rocm_accel.enable(hosts=[], attention="aiter-triton")
    inputs = torch.randn(3, 1, 9, 2, 16, device=device).half()
    assert_mode_is_seen(rocm_accel.attention, formula, inputs, aten._softmax_backward_data, tolerance=2**-8)
    assert routes.calls("attention") == {"aiter-triton": 1}


def test_attention_on_torch_s_ops_stays_fused_in_the_backward(device, routes):
    gradients(rocm_accel.attention, torch.randn(3, 1, 9, 2, 16, device=device).half(), mode := Scaling())
    assert any("attention" in str(op) for op in mode.seen)
    assert aten._softmax not in mode.seen
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("form", ["plain", "left"])
def test_a_model_s_attention_is_the_host_s_only_under_the_mode(device, routes, form):
    names = [f"_scaled_dot_product_{kind}" for kind in ("flash_attention_for_cpu", "efficient_attention")]
    model, inputs = build("llama", device), batch(form, device)
    modes = [Scaling(*(getattr(aten, name) for name in names)), contextlib.nullcontext()] * 2

    def logits(mode):
        with mode:
            return model(**inputs, use_cache=False).logits.detach()

    stock = [logits(mode) for mode in modes]
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    assert_near([logits(mode) for mode in modes], stock, 1e-4)
    assert routes.calls("attention") == {"host": 4, ATTENTION: 4}
    assert "Scaling is active" in routes.reasons("attention")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("covered", "backend"), [("forward", "host"), ("backward", ATTENTION)])
def test_a_recomputation_takes_its_forward_s_route(device, routes, reentrant, covered, backend):
    def around(name):
        return Scaling() if name == covered else contextlib.nullcontext()

    def step():
        model = build("llama", device).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with around("forward"):
            loss = model(**batch("left", device), use_cache=False).logits.square().mean()
        with around("backward"):
            loss.backward()
        return [p.grad for p in model.parameters()]

    stock = step()
    rocm_accel.enable(anywhere=True, attention=ATTENTION, norm="triton", glu="triton")
    assert_near(step(), stock, 1e-4)
    assert routes.calls("attention") == {backend: 4}
    assert routes.calls("glu") == {"host" if backend == "host" else "triton": 4}


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize(
    ("name", "kernel", "op"),
    [
        ("rsqrt", lambda x: 1.5 / x.sqrt(), "norm"),
        ("silu", lambda x: x.relu(), "glu"),
        ("neg", lambda x: x * 1, "rope"),
    ],
)
def test_a_kernel_that_is_registered_over_torch_s_runs_until_it_is_removed(device, routes, name, kernel, op):
    def logits():
        return model(**batch("plain", device)).logits.detach()

    def before_with_and_after():
        results = [logits()]
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(name, kernel, device.type.upper())
            results.append(logits())
        return [*results, logits()]

    model = build("llama", device)
    stock = before_with_and_after()
    assert not torch.allclose(stock[0], stock[1], atol=1e-2)
    rocm_accel.enable(anywhere=True, rope="torch", norm="torch", glu="torch")
    assert_near(before_with_and_after(), stock, 1e-4)
    assert routes.calls(op)["torch"] == 2 * routes.calls(op)["host"]
    assert f"registered over torch's own for aten/{name}/" in routes.reasons(op)

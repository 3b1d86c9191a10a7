import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rocm_accel
from tests.ops.experts.calls import (
    GPT_OSS,
    assert_right,
    formula,
    gpt_oss_gate,
    ours,
    random_index,
    random_tensors,
    swiglu,
)
from tests.support import assert_near, results_and_gradients


def test_gpt_oss_with_transposed_weights(backend, device):
    index = random_index(device)
    tensors = random_tensors(index)
    tensors[2:4] = (weight.mT.contiguous().mT for weight in tensors[2:4])
    results = assert_right(index, tensors, gpt_oss_gate, **GPT_OSS)
    assert [grad.stride() for grad in results[3:5]] == [weight.stride() for weight in tensors[2:4]]


def test_an_activation_of_the_callers_gets_its_own_gradients(backend, device):
    index = random_index(device).index_fill(0, torch.tensor([3], device=device), 4)
    tensors = [torch.tensor(0.7, device=device), *random_tensors(index)]
    results = results_and_gradients(
        lambda scale, *rest: ours(index, activation=lambda x: swiglu(x * scale))(*rest), tensors
    )
    exact = results_and_gradients(
        lambda scale, *rest: formula(index, lambda x: swiglu(x * scale))(*rest), tensors, torch.float64
    )
    assert_near(results, exact, 1e-5)


def test_idle_experts_get_exact_zeros(backend, device, nan_filled_memory):
    index = torch.tensor([1] + [2] * 127, device=device)[:, None]
    for _ in range(2):
        for gradient in assert_right(index, random_tensors(index))[3:]:
            assert not gradient[[0, 3]].any()


@pytest.mark.parametrize(("sentinel", "share"), [(4, 0.5), (-1, 0.5), (2**32 + 1, 1)])
def test_an_index_outside_the_experts_is_skipped(backend, device, nan_filled_memory, sentinel, share):
    index = random_index(device)
    is_skipped = torch.rand(index.shape, device=device) < share
    index[is_skipped] = sentinel
    grad_routing = assert_right(index, random_tensors(index))[2]
    assert not grad_routing[is_skipped].any()


def test_no_tokens_give_zero_gradients(backend, device, nan_filled_memory):
    index = random_index(device, tokens=0)
    out, _, _, *gradients = results_and_gradients(ours(index), random_tensors(index))
    assert out.shape == (0, 32)
    assert not any(gradient.any() for gradient in gradients)


def test_strided_tensors_and_a_broadcast_gradient(backend, device):
    index = random_index(device, top_k=4).int()[:, ::2]
    strided = [torch.stack([x, x], -1)[..., 1].requires_grad_() for x in random_tensors(index)]
    copies = [x.detach().clone() for x in strided]
    gradients = torch.autograd.grad(ours(index)(*strided).sum(), strided)
    assert_near(gradients, torch.autograd.grad(formula(index)(*strided).sum(), strided), 1e-5)
    assert all(map(torch.equal, strided, copies))


def test_frozen_weights_save_no_input(backend, device):
    index = random_index(device)
    x, *others = random_tensors(index)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = ours(index)(x.requires_grad_(), *others)
    large = [
        t.shape for t in saved if t.is_floating_point() and t.ndim == 2 and t.shape[1] > 2 and len(t) > 4
    ]
    assert large == [(index.numel(), 32)], "only the up projection is saved"
    expected = torch.autograd.grad(formula(index)(x, *others).sum(), x)
    assert_near(torch.autograd.grad(out.sum(), x), expected, 1e-5)


def test_second_derivatives(backend, device):
    index = random_index(device)

    def gradients_of(function):
        return lambda *xs: torch.autograd.grad(function(*xs).square().sum(), xs, create_graph=True)

    tensors = random_tensors(index)
    exact = results_and_gradients(gradients_of(formula(index)), tensors, torch.float64)
    assert_near(results_and_gradients(gradients_of(ours(index)), tensors), exact, 1e-5)


@pytest.mark.parametrize("order", [1, 2])
def test_both_passes_under_saved_tensor_hooks(backend, device, order):
    index = random_index(device)

    def derivative(function):
        if order == 1:
            return function
        return lambda *xs: torch.autograd.grad(function(*xs).square().sum(), xs, create_graph=True)

    tensors = random_tensors(index)
    exact = results_and_gradients(derivative(formula(index)), tensors, torch.float64)
    with torch.autograd.graph.save_on_cpu():
        assert_near(results_and_gradients(derivative(ours(index)), tensors), exact, 1e-5)


def test_a_mapped_backward_with_a_frozen_up_projection(backend, device):
    index = random_index(device)
    tensors, grads = random_tensors(index), torch.randn(3, 12, 32, device=device)
    down = tensors[3].requires_grad_()
    actual, expected = (
        torch.vmap(lambda grad, out=out: torch.autograd.grad(out, down, grad, retain_graph=True))(grads)
        for out in (ours(index)(*tensors), formula(index)(*tensors))
    )
    assert_near(actual, expected, 1e-5)


def test_batched_gradients(backend, device):
    index = random_index(device)
    tensors = [x.requires_grad_() for x in random_tensors(index)]
    grads = torch.randn(3, 12, 32, device=device)
    actual, expected = (
        torch.autograd.grad(function(*tensors), tensors, grads, is_grads_batched=True)
        for function in (ours(index), formula(index))
    )
    assert_near(actual, expected, 1e-5)


def test_a_checkpointed_call_gives_the_same_bits(backend, device):
    index = random_index(device)
    tensors = random_tensors(index)
    again = results_and_gradients(lambda *xs: checkpoint(ours(index), *xs, use_reentrant=False), tensors)
    assert all(map(torch.equal, again, results_and_gradients(ours(index), tensors)))


def test_autocast_lowers_the_products(backend, device):
    index = random_index(device)
    x, routing_weights, *parameters = random_tensors(index)
    with torch.autocast(device.type, torch.float16):
        out = ours(index)(x, routing_weights, *parameters)
    assert torch.equal(out, ours(index)(x.half(), routing_weights, *(p.half() for p in parameters)).float())


def test_experts_without_a_gate(device):
    rocm_accel.enable(experts="torch")
    index = random_index(device)
    assert_right(index, random_tensors(index, gated=False), functional.gelu, activation="gelu")


def test_without_a_back_end_the_formula_runs(device, routes):
    rocm_accel.enable(experts="host")
    index = random_index(device)
    index[::3] = 4
    x, *others = random_tensors(index)
    assert_right(index, [x, *others])
    batch = torch.stack([x, -x])
    mapped = [torch.vmap(lambda x, f=f: f(x, *others))(batch) for f in (ours(index), formula(index))]
    assert_near(mapped[:1], mapped[1:], 1e-5)
    assert routes.calls("experts") == {"host": 2}
    assert ours(index.to("meta"))(*(t.to("meta") for t in (x, *others))).shape == x.shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 6, 32)}, r"x must be \[tokens, 32\]"),
        ({"x": None}, "x must be a tensor"),
        ({"expert_index": torch.zeros(12, 2)}, "expert_index must be an int32 or int64"),
        ({"expert_index": [0, 1]}, "expert_index must be a tensor"),
        ({"routing_weights": torch.zeros(12, 4)}, "routing_weights must .* expert_index's shape"),
        ({"up_weight": torch.zeros(4, 24, 32)}, r"up_weight must be \[4, 32 or 16, 32\]"),
        ({"down_weight": torch.zeros(32, 16)}, r"down_weight must be \[experts"),
        ({"down_weight": torch.zeros(4, 32, 16).half()}, "down_weight is torch.float16"),
        ({"up_bias": torch.zeros(32)}, r"up_bias must be \[4, 32\]"),
        ({"down_bias": torch.zeros(4, 32, device="meta")}, "down_bias is on meta"),
        ({"activation": "swish"}, "one of silu"),
        ({"activation": torch.tanh}, r"activation must return \[24, 16\]"),
        ({"activation": swiglu, "limit": 7}, "need a named activation"),
        ({"activation": "gelu", "alpha": 2}, "alpha belongs to silu"),
        ({"limit": 0}, "limit must be positive"),
        ({"up_weight": torch.zeros(4, 16, 32), "interleaved": True}, "need a gate"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    rocm_accel.enable(experts="torch")
    index = random_index("cpu")
    arguments = dict(
        zip(("x", "routing_weights", "up_weight", "down_weight"), random_tensors(index), strict=False)
    )
    with pytest.raises((TypeError, ValueError), match=message):
        rocm_accel.experts(**{"expert_index": index, **arguments, **change})


def test_a_hook_may_hand_saved_tensors_back_with_other_strides(backend, device, routes):
    def spread(x):
        return torch.stack((x, torch.zeros_like(x)), -1)[..., 0]

    index = random_index(device)
    tensors = random_tensors(index)
    exact = results_and_gradients(formula(index), tensors, torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: spread(x.detach()), lambda x: x):
        assert_near(results_and_gradients(ours(index), tensors), exact, 1e-5)
    assert routes.calls("experts") == {backend: 1}

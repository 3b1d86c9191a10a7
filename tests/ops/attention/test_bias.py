"""A bias that hides keys with a huge finite number."""

import functools

import pytest
import torch

import rocm_accel
from tests.support import ATTENTION, assert_near, results_and_gradients

LENGTH = 8


def plain(q, k, v, bias, causal):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + bias
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def fused(q, k, v, bias, causal):
    return rocm_accel.attention(q, k, v, bias=bias, causal=causal)


def compare(device, dtype, hidden, causal, function=fused):
    bias = torch.zeros(2, 1, 1, LENGTH, dtype=dtype, device=device)
    bias[0, ..., hidden] = torch.finfo(dtype).min
    inputs = [*torch.randn(3, 2, LENGTH, 2, 16, device=device).to(dtype), bias]
    exact = results_and_gradients(functools.partial(plain, causal=causal), inputs, torch.float64)
    ours = results_and_gradients(functools.partial(function, causal=causal), inputs)
    assert_near(ours, exact, max(8 * torch.finfo(dtype).eps, 2e-5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(("hidden", "causal"), [(slice(None), False), (slice(3), True)])
def test_a_query_with_every_key_hidden_runs_in_plain_pytorch(device, routes, dtype, hidden, causal):
    compare(device, dtype, hidden, causal)
    assert routes.calls("attention") == {"host": 1}
    assert "large finite number" in routes.reasons("attention")


@pytest.mark.parametrize(("hidden", "causal"), [(slice(3), False), (slice(5, None), True)])
def test_the_call_stays_fused_while_every_query_has_a_key(device, routes, hidden, causal):
    compare(device, torch.float32, hidden, causal)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_compiled_graph_decides_on_each_run(device, routes, fresh_compiler):
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    for hidden in (slice(5, None), slice(3)):
        compare(device, torch.float32, hidden, True, compiled)
    assert routes.calls("attention") == {ATTENTION: 1, "host": 1}

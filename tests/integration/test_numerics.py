"""The first promise where rounding or infinities could break it."""

import types

import pytest
import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rocm_accel
from tests import formulas
from tests.support import ATTENTION, assert_as_accurate, assert_near, results_and_gradients

LENGTH = 256


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("padding", [slice(100), slice(20, None)], ids=["left", "right"])
def test_key_gradients_that_are_sums_of_many_parts(device, routes, dtype, padding):
    rows, group = 2, 16
    keep = torch.ones(rows, LENGTH, dtype=torch.bool, device=device)
    keep[0, padding] = False
    lengths = {"q_length": LENGTH, "kv_length": LENGTH, "cache_position": torch.arange(LENGTH, device=device)}

    def attend(q, k, v):
        mask = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](
            batch_size=rows, attention_mask=keep, mask_function=causal_mask_function, device=device, **lengths
        )
        module = types.SimpleNamespace(num_key_value_groups=group)
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, q, k, v, mask)[0]

    inputs = [torch.randn(rows, heads, LENGTH, 32).to(device, dtype) for heads in (group, 1, 1)]
    exact, host = results_and_gradients(attend, inputs, torch.float64), results_and_gradients(attend, inputs)
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    assert_as_accurate(results_and_gradients(attend, inputs), host, exact)
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("backend", [ATTENTION, "host"])
@pytest.mark.parametrize("hidden_by", ["causality", "bias"])
def test_a_sink_that_is_off_and_a_query_that_sees_no_key(device, routes, backend, hidden_by):
    q, k, v = (torch.randn(1, length, 2, 8, device=device) for length in (4, 2, 2))
    bias = torch.tensor([-torch.inf, -torch.inf, 0, 0], device=device)[:, None].repeat(1, 2)
    options = {"causal": True} if hidden_by == "causality" else {"bias": bias}
    sinks = torch.full((2,), -torch.inf, device=device)
    exact = results_and_gradients(lambda *x: formulas.attend(*x, **options), (q, k, v), torch.float64)
    rocm_accel.enable(hosts=[], attention=backend)
    ours = results_and_gradients(
        lambda *x: rocm_accel.attention(*x[:3], sinks=x[3], **options), (q, k, v, sinks)
    )
    assert_near(ours, [*exact, torch.zeros_like(sinks)], 1e-5)
    assert routes.calls("attention") == {backend: 1}


@pytest.mark.parametrize(("scale", "backend"), [(1e-50, "host"), (1e-40, "host"), (1e-29, ATTENTION)])
def test_a_tiny_scale(device, routes, scale, backend):
    inputs, options = torch.randn(3, 1, 5, 2, 8, device=device), {"causal": True, "scale": scale}
    exact = results_and_gradients(lambda *x: formulas.attend(*x, **options), inputs, torch.float64)
    assert_near(results_and_gradients(lambda *x: rocm_accel.attention(*x, **options), inputs), exact, 1e-5)
    assert routes.calls("attention") == {backend: 1}

"""Sequence lengths are read for each call, so no edit of them can be missed."""

import pytest
import torch

import rocm_accel
from tests.adapters.transformer_engine import formulas
from tests.adapters.transformer_engine.layers import Case, assert_rounding_only
from tests.support import ATTENTION, results_and_gradients

FIRST, SECOND = (12, 5, 8), (4, 12, 9)


def case_of(lengths, format="thd"):
    return Case(format, "padding_causal", lengths=(lengths, lengths))


def stack(layers, **options):
    return lambda *inputs: [layer(*inputs, max_seqlen_q=12, max_seqlen_kv=12, **options) for layer in layers]


def check(run, case, inputs, layers):
    exact = results_and_gradients(lambda *xs: [case.exact(*xs) for _ in range(layers)], inputs, torch.float64)
    assert_rounding_only(results_and_gradients(run, inputs), exact)


@pytest.fixture(autouse=True)
def _rescued(fork):
    rocm_accel.enable(anywhere=True)


@pytest.mark.parametrize("format", ["thd", "bshd"])
def test_each_call_waits_once(device, routes, waits, format):
    layers = [case_of(FIRST, format).layer(layer_number=number) for number in (1, 2, 3)]
    for step, lengths in enumerate((FIRST, SECOND), 1):
        case, bounds = case_of(lengths, format), formulas.bounds(lengths, device)
        hidden = torch.arange(12, device=device) >= bounds.diff()[:, None, None, None]
        given = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds.clone()}
        run = stack(layers, **(given if format == "thd" else {"attention_mask": (hidden, hidden)}))
        check(run, case, case.inputs(device), 3)
        assert len(waits) == step * len(layers) * 2
    assert routes.calls("attention") == {ATTENTION: 6}


def refill_between(numbers, device, edit):
    first, second = (case_of(FIRST).layer(layer_number=number) for number in numbers)
    bounds, inputs = formulas.bounds(FIRST, device), case_of(FIRST).inputs(device)
    stack([first], cu_seqlens_q=bounds, cu_seqlens_kv=bounds)(*inputs)
    edit(bounds).copy_(formulas.bounds(SECOND, device))
    check(stack([second], cu_seqlens_q=bounds, cu_seqlens_kv=bounds), case_of(SECOND), inputs, 1)


@pytest.mark.parametrize("numbers", [(None, None), (2, 1), (1, 9), (1, 2)])
def test_a_buffer_that_is_filled_again(device, routes, numbers):
    """Through ``data`` the version stays, as it does in a collective."""
    refill_between(numbers, device, lambda bounds: bounds.data)
    assert routes.calls("attention") == {ATTENTION: 2}


def test_an_edit_in_inference_mode_is_seen(device, routes):
    case, inputs = case_of(SECOND), case_of(SECOND).inputs(device)
    with torch.inference_mode():
        bounds = formulas.bounds(FIRST, device)
        first, second = (
            stack([case.layer(layer_number=n)], cu_seqlens_q=bounds, cu_seqlens_kv=bounds) for n in (1, 2)
        )
        first(*inputs)
        bounds.copy_(formulas.bounds(SECOND, device))
        assert_rounding_only(second(*inputs), [case.exact(*(x.double() for x in inputs))])
    assert routes.calls("attention") == {ATTENTION: 2}

import pytest
import torch

import rocm_accel
from tests.adapters.torch.calls import ATTENTION, compare, sdpa
from tests.support import assert_near, results_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|NestedTensor)")
QUERIES, KEYS = (5, 1, 18), (9, 4, 11)


def packed(device, key_heads=4, dtype=torch.float16, channels=16):
    return [torch.randn(24, heads, channels, device=device).to(dtype) for heads in (4, key_heads, key_heads)]


def jagged(tensors, queries=QUERIES, keys=KEYS, **options):
    offsets = {n: torch.tensor([0, *n], device=tensors[0].device).cumsum(0) for n in (queries, keys)}
    nested = [
        torch.nested.nested_tensor_from_jagged(x, offsets[lengths]).transpose(1, 2)
        for x, lengths in zip(tensors, (queries, keys, keys), strict=True)
    ]
    # The sum needs the ragged axis of the result to be the query's own.
    return (sdpa(*nested, **options) + nested[0] * 0).transpose(1, 2).values()


def strided(tensors):
    nested = [
        torch.nested.as_nested_tensor([row.transpose(0, 1) for row in x.split(lengths)])
        for x, lengths in zip(tensors, (QUERIES, KEYS, KEYS), strict=True)
    ]
    return torch.cat([row.transpose(0, 1) for row in sdpa(*nested).unbind()])


def row_by_row(tensors, lengths, **options):
    rows = zip(*[x.transpose(0, 1).split(lengths, 1) for x in tensors], strict=True)
    return torch.cat([sdpa(*row, **options) for row in rows], 1).transpose(0, 1)


@pytest.mark.parametrize("backend", [ATTENTION, "triton"])
@pytest.mark.parametrize("form", [jagged, strided])
def test_a_math_call_is_routed(device, routes, request, form, backend):
    if backend == "triton":
        request.getfixturevalue("own_attention")
    # No fused kernel takes nested heads of this size.
    compare(lambda *qkv: form(qkv), packed(device, channels=12), strict=True)
    assert routes.calls("attention") in ({backend: 1}, {"aotriton": 1})


@pytest.mark.parametrize("form", [jagged, strided])
def test_a_named_back_end_takes_each_call_once(device, routes, form):
    compare(lambda *qkv: form(qkv), packed(device), attention="triton")
    assert routes.calls("attention") == {"triton": 1}
    routes.reset()
    compare(lambda *qkv: form(qkv), packed(device, dtype=torch.float32, channels=6), attention="triton")
    assert routes.calls("attention") == {"host": 1}


def test_a_named_back_end_takes_causal_and_grouped_jagged_calls(device, routes):
    tensors, options = packed(device, key_heads=2), {"is_causal": True, "enable_gqa": True}
    exact = results_and_gradients(lambda *qkv: row_by_row(qkv, QUERIES, **options), tensors, torch.float64)
    rocm_accel.enable(anywhere=True, attention="triton")
    assert_near(
        results_and_gradients(lambda *qkv: jagged(qkv, keys=QUERIES, **options), tensors), exact, 2e-3
    )
    assert routes.calls("attention") == {"triton": 1}


def test_a_jagged_result_knows_its_longest_row(device, routes):
    rows = [torch.randn(length, 4, 16, device=device).half() for length in QUERIES]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    stock = sdpa(x, x, x).transpose(1, 2).to_padded_tensor(0.0)
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    assert_near([sdpa(x, x, x).transpose(1, 2).to_padded_tensor(0.0)], [stock], 2e-3)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_jagged_tensors_under_autocast(device, routes):
    tensors = packed(device, dtype=torch.float32, channels=12)
    stock = jagged([x.half() for x in tensors])
    rocm_accel.enable(anywhere=True)
    with torch.autocast(device.type, torch.float16):
        assert_near([jagged(tensors)], [stock], 2e-3)
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("named", [None, ATTENTION])
def test_in_inference_mode(device, routes, named):
    tensors = packed(device, channels=12)
    stock = strided(tensors)
    rocm_accel.enable(anywhere=True, attention=named)
    with torch.inference_mode():
        assert_near([strided(tensors)], [stock], 2e-3)
    assert routes.calls("attention") == {ATTENTION: 1}

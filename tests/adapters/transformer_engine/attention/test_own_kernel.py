"""Rescued calls on our own kernel, which takes each in one launch and never reads its lengths."""

import pytest
import torch

import rocm_accel
from rocm_accel.adapters.transformer_engine.attention import wrappers
from rocm_accel.system import devices
from tests.adapters.transformer_engine import formulas
from tests.adapters.transformer_engine.attention.test_wrappers import OTHERS, SAME, UNFUSED
from tests.adapters.transformer_engine.layers import Case, assert_rounding_only
from tests.support import needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
# The interpreter gets bf16 wrong.
CASES = {name: x for name, x in (UNFUSED | OTHERS).items() if x.bias is None and x.dtype == torch.float16}
PACKED = Case("thd", "padding_causal", lengths=SAME)


@pytest.fixture(autouse=True)
def _rescued(fork, own_attention):
    rocm_accel.enable(anywhere=True, strict=True)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_rescued_call_matches_float64_with_no_wait(case, device, routes, waits):
    case.check(device)
    assert (routes.calls("attention"), waits) == ({"triton": 1}, [])


@pytest.mark.parametrize("name", ["window", "top left, more queries"])
def test_a_repeated_call_is_not_translated_again(name, device, routes, monkeypatch):
    CASES[name].check(device)
    monkeypatch.setattr(wrappers, "KernelCall", None)
    CASES[name].check(device)
    assert routes.calls("attention") == {"triton": 2}


def test_packed_sequences_are_rescued_during_capture(device, routes, monkeypatch):
    PACKED.check(device)
    monkeypatch.setattr(devices, "is_stream_capturing", lambda device: True)
    PACKED.check(device)
    assert routes.calls("attention") == {"triton": 2}


@needs_gpu
@torch.no_grad()
def test_a_captured_graph_follows_new_lengths(device):
    layer, inputs, bounds = PACKED.layer(), PACKED.inputs(device), formulas.bounds(SAME[0], device)
    options = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds, "max_seqlen_q": 12, "max_seqlen_kv": 12}
    layer(*inputs, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*inputs, **options)
    later = Case("thd", "padding_causal", lengths=((4, 12, 9),) * 2)
    bounds.copy_(formulas.bounds(later.lengths[0], device))
    graph.replay()
    assert_rounding_only([out], [later.exact(*(x.double() for x in inputs))])

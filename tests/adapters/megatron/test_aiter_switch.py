"""AITER and ``NVTE_USE_AITER_ROPE``, with a double of AITER on a CPU that passes for an AMD GPU."""

import sys

import pytest
import torch

import rocm_accel
from tests.adapters.megatron.support import YARN, against_stock, bounds_of, group_of, rotate, since
from tests.doubles.aiter_machine.modules import calls
from tests.support import assert_near, results_and_gradients, run_python

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the double runs on the CPU")


def call_with(shape=(6, 1, 1, 8), bounds=None, **options):
    t, freqs = torch.randn((6, 2, 3, 8) if bounds is None else (8, 3, 8)), torch.randn(shape)
    return lambda: results_and_gradients(lambda t: rotate(t, freqs, bounds, **options), [t])


@pytest.mark.parametrize(
    ("options", "backend", "kernel"),
    [
        ({"interleaved": True}, "aiter", "rope_bwd_impl"),
        ({"shape": (6, 1, 1, 4), "mscale": YARN}, "aiter", "rope_cached_bwd_impl"),
        ({"shape": (6, 2, 1, 8), "mscale": YARN}, "aiter", "rope_cached_bwd_impl"),
        pytest.param({"bounds": bounds_of([2, 6], "cpu")}, "aiter", "rope_thd_bwd_impl", marks=since(0, 13)),
        pytest.param(
            {"bounds": bounds_of([2, 6], "cpu"), "mscale": YARN}, "triton", None, marks=since(0, 13)
        ),
        ({"latent": True}, "triton", None),
    ],
)
def test_on_sends_rope_to_aiter_and_then_our_kernel(
    options, backend, kernel, start, aiter, no_child_trial, routes
):
    call = call_with(**options)
    expected = call()
    aiter()
    start()
    assert_near(call(), expected, 1e-6)
    assert routes.calls("rope") == {backend: 1}
    assert (calls[-1][0] if backend == "aiter" else None) == kernel


def test_unasked_a_scale_goes_to_our_kernel_and_the_rest_to_aiter(aiter, no_child_trial, routes):
    aiter().place("module_rope_general_fwd", "module_rope_general_bwd")
    rocm_accel.enable()
    call_with()()
    call_with(mscale=YARN)()
    assert routes.calls("rope") == {"aiter": 1, "triton": 1}
    assert "scaling the tables for it takes further launches" in routes.reasons("rope")


def test_aiter_alone_takes_the_dense_calls_of_packed_rows_on_two_ranks(aiter, no_child_trial, routes):
    aiter()
    freqs, bounds = torch.randn(12, 1, 1, 8), bounds_of([4, 12], "cpu")
    options = {"mscale": YARN, "group": group_of(2, 1)}
    against_stock(
        lambda t: rotate(t, freqs, bounds, **options), [torch.randn(8, 3, 8)], rope="aiter", strict=True
    )
    assert routes.backends("rope") == {"aiter"}


def test_a_missing_aiter_is_an_error(start, amd_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", type(sys)("aiter"))
    start()
    with pytest.raises(RuntimeError, match=r"NVTE_USE_AITER_ROPE is on, .* an unrelated one"):
        call_with()()


def test_off_keeps_rope_with_megatron_even_when_enabled(start, amd_gpu, routes):
    start(NVTE_USE_AITER_ROPE="0", ROCM_ACCEL="1")
    call_with()()
    assert routes.calls("rope") == {"host": 1}
    assert "NVTE_USE_AITER_ROPE is off" in routes.reasons("rope")


def test_a_fresh_process_is_patched_when_it_imports_megatron():
    code = """
        import sys, rocm_accel.startup, rocm_accel
        assert rocm_accel.report().to_dict()["hosts"]["megatron"]["state"] == "waiting"
        assert not {"torch", "megatron.core"} & set(sys.modules)
        sys.modules["transformer_engine"] = None
        import torch
        from megatron.core.models.common.embeddings.rotary_pos_embedding import _apply_rotary_pos_emb_bshd
        _apply_rotary_pos_emb_bshd(torch.ones(2, 1, 1, 8), torch.ones(2, 1, 1, 8), mscale=1.3)
    """
    result = run_python(code, NVTE_USE_AITER_ROPE="1", ROCM_ACCEL_ANYWHERE="1", ROCM_ACCEL_REPORT="1")
    assert ["megatron", "rope", "triton", "1"] in [line.split()[:4] for line in result.stderr.splitlines()]

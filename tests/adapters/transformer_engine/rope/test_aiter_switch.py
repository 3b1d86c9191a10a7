"""``NVTE_USE_AITER_ROPE``, with a double of AITER on a CPU that passes for an AMD GPU."""

import sys

import pytest
import torch
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb
from transformer_engine.pytorch.cpp_extensions import fused_attn

import rocm_accel
from rocm_accel.system import devices
from tests.adapters.transformer_engine import formulas
from tests.doubles.aiter_machine.modules import calls
from tests.support import assert_near, results_and_gradients, run_python

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the double runs on the CPU")


def check(format="sbhd", backward=True, **options):
    t, freqs = torch.randn((6, 3, 8) if format == "thd" else (6, 6, 3, 8)), torch.randn(20, 1, 1, 8)
    options["tensor_format"] = format

    def results(function, **more):
        if not backward:
            return [function(t, freqs, **options, **more)]
        return results_and_gradients(lambda t: function(t, freqs, **options, **more), [t])

    assert_near(results(apply_rotary_pos_emb, fused=True), results(formulas.rope), 1e-6)


def test_on_sends_rope_alone_to_aiter_and_then_our_kernel(start, aiter, no_child_trial, routes):
    aiter()
    attention = fused_attn.fused_attn_fwd
    start(NVTE_USE_AITER_ROPE=" 'True' ")
    check("sbhd")
    check("bshd", interleaved=True)
    check("thd", cu_seqlens=formulas.bounds([2, 4], "cpu"))
    assert routes.calls("rope") == {"aiter": 3}
    assert {"rope_fwd_impl", "rope_bwd_impl", "rope_thd_bwd_impl"} <= {name for name, _ in calls}
    check("thd", cu_seqlens=formulas.bounds([4, 8], "cpu"), cp_size=2, cp_rank=1)
    assert routes.calls("rope") == {"aiter": 3, "triton": 1}
    assert fused_attn.fused_attn_fwd is attention
    assert rocm_accel.report().to_dict()["hosts"]["transformers"]["state"] in ("off", "absent")


def test_a_missing_aiter_is_an_error_unless_other_back_ends_are_named(start, amd_gpu, routes, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", type(sys)("aiter"))
    start()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"NVTE_USE_AITER_ROPE is on, .* an unrelated one"):
            check()
    rocm_accel.enable(rope="triton")
    check()
    assert routes.calls("rope") == {"triton": 1}


@pytest.mark.filterwarnings("ignore:rocm_accel")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise RuntimeError('rocminfo failed')", "rocminfo failed"), ("", "without its HIP ops")],
)
def test_a_broken_aiter_is_an_error(fault, cause, start, aiter, no_child_trial):
    aiter().break_import(fault)
    start()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"NVTE_USE_AITER_ROPE is on, .*{cause}"):
            check()


def test_off_keeps_rope_with_te_even_when_enabled(start, amd_gpu, routes, kernel_calls):
    start(NVTE_USE_AITER_ROPE="0", ROCM_ACCEL="1")
    check(backward=False)
    assert (routes.calls("rope"), kernel_calls) == ({"host": 1}, {"fused_rope_forward": 1})
    assert "NVTE_USE_AITER_ROPE is off" in routes.reasons("rope")


def test_rocm_accel_off_wins(start, amd_gpu, routes, kernel_calls):
    start(ROCM_ACCEL="0")
    check(backward=False)
    assert (routes.calls("rope"), kernel_calls) == ({}, {"fused_rope_forward": 1})


@pytest.mark.parametrize(
    ("value", "enabled", "backend"), [("1", "", "host"), ("1", "1", "triton"), ("0", "1", "triton")]
)
def test_no_effect_on_cuda(value, enabled, backend, start, fresh_backends, routes, monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda device: "cuda")
    start(NVTE_USE_AITER_ROPE=value, ROCM_ACCEL=enabled, ROCM_ACCEL_ANYWHERE="1")
    check(backward=False)
    assert routes.calls("rope") == {backend: 1}


def test_a_bad_value_names_the_choices(monkeypatch):
    monkeypatch.setenv("NVTE_USE_AITER_ROPE", "aiter")
    with pytest.raises(ValueError, match="NVTE_USE_AITER_ROPE='aiter' is not a switch: use 1/0"):
        rocm_accel.enable()


def test_a_fresh_process_is_patched_when_it_imports_te():
    code = """
        import sys, rocm_accel.startup, rocm_accel
        assert "torch" not in sys.modules
        assert rocm_accel.report().to_dict()["hosts"]["transformer_engine"]["state"] == "waiting"
        from tests.adapters.transformer_engine import stand_in
        stand_in.prepare()
        import torch
        from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb
        apply_rotary_pos_emb(torch.ones(2, 1, 1, 8), torch.ones(2, 1, 1, 8), fused=True)
    """
    result = run_python(code, NVTE_USE_AITER_ROPE="1", ROCM_ACCEL_ANYWHERE="1", ROCM_ACCEL_REPORT="1")
    rows = [line.split()[:4] for line in result.stderr.splitlines()]
    assert ["transformer_engine", "rope", "triton", "1"] in rows

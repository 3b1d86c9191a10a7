"""The cases of the Apex adapter's tests, on a patched Apex."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from apex.transformer.functional import fused_rope, fused_rope_aiter

from tests.adapters.apex import double
from tests.patches.patched.plugin import import_again, library_lent

with library_lent():
    from tests import known_faults
    from tests.adapters.apex import test_rope as adapter_tests
    from tests.adapters.apex.test_rope import FORMULAS, arguments, function
    from tests.support import Routes, assert_near, results_and_gradients

BASES = dict(zip(FORMULAS, (f"FusedRoPE{form}Func" for form in ("", "Cached", "THD", "2D")), strict=True))
(REJECTED,) = adapter_tests.test_what_the_native_kernel_rejects_is_an_error.pytestmark


@pytest.fixture
def native_calls():
    calls = sys.modules[double.EXTENSION].calls
    calls.clear()
    return calls


def check(variant, rotate, t, *rest):
    ours = results_and_gradients(lambda t: rotate(t, *rest), [t])
    exact = results_and_gradients(lambda t: FORMULAS[variant](t, *rest), [t], torch.float64)
    assert_near(ours, exact, 2 * torch.finfo(t.dtype).eps)
    assert all(x.is_contiguous() and x.dtype == t.dtype for x in ours)


@pytest.mark.parametrize(("width", "dtype"), [(16, torch.float32), (8, torch.float16)])
@pytest.mark.parametrize("variant", FORMULAS)
def test_every_variant_and_base_class(variant, width, dtype, aiter_calls, native_calls):
    for rotate in (function(fused_rope, variant), getattr(fused_rope, BASES[variant]).apply):
        check(variant, rotate, *arguments(variant, "cpu", width, dtype))
        assert aiter_calls() == [f"rope{variant}_fwd_impl", f"rope{variant}_bwd_impl"]
    assert not native_calls


@pytest.mark.parametrize("variant", ["", "_cached"])
def test_transposed_output_memory_and_the_gradient_of_a_sum(variant, aiter_calls):
    t, *tables = arguments(variant, "cpu")
    out = function(fused_rope, variant)(t.requires_grad_(), *tables, transpose_output_memory=True)
    (gradient,), exact = torch.autograd.grad(out.sum(), t), FORMULAS[variant](t.double(), *tables)
    assert_near([out.detach(), gradient], [exact.detach(), *torch.autograd.grad(exact.sum(), t)], 1e-6)
    assert all(x.transpose(0, 1).is_contiguous() for x in (out, gradient))
    assert len(aiter_calls()) == 2


@pytest.fixture
def native_raises(monkeypatch):
    for variant in FORMULAS:
        error = mock.Mock(side_effect=RuntimeError("the native kernel's own error"))
        monkeypatch.setattr(sys.modules[double.EXTENSION], f"forward{variant}", error)


@pytest.mark.parametrize(*REJECTED.args)
@pytest.mark.usefixtures("native_raises")
def test_what_the_native_kernel_rejects_goes_to_it(variant, position, spoil, message, aiter_calls):
    given = list(arguments(variant, "cpu"))
    given[position] = spoil(given[position])
    given[0] = given[0].contiguous()
    with pytest.raises(RuntimeError, match="own error"):
        function(fused_rope, variant)(*given)
    assert not aiter_calls()


@pytest.mark.parametrize(
    "shape", [(0, 1, 1, 16), (1, 2**16, 1, 16), (2**10, 2**14, 1, 2), (2**10, 2**10, 32, 16)]
)
@pytest.mark.usefixtures("native_raises")
def test_sizes_that_aiter_cannot_launch_go_to_the_native_kernel(shape, aiter_calls):
    with pytest.raises(RuntimeError, match="own error"):
        function(fused_rope, "")(torch.zeros(()).expand(shape), torch.zeros(shape[0], 1, 1, 2))
    assert not aiter_calls()


@known_faults.each(known_faults.AITER_ROPE)
def test_known_faults(row, play_aiter, aiter_calls, native_calls):
    def rotate(x, angles):
        return function(fused_rope, "")(x.transpose(0, 1), angles[:, None, None]).transpose(0, 1)

    play_aiter(*row.machine)
    row.check(rotate)
    assert (len(aiter_calls()), native_calls.total()) == ((2, 0) if "apex" in row.served_by else (0, 2))


@known_faults.each(known_faults.AITER_ROPE_SIZES)
def test_sizes(row, play_aiter):
    play_aiter(*row.machine)
    t, freqs = row.tensor().transpose(0, 1), torch.empty(row.tokens, 1, 1, 2, device="meta")
    assert fused_rope_aiter._can_use_aiter_sbhd(t, freqs) == ("apex" in row.served_by)


@pytest.mark.parametrize(("version", "is_taken"), known_faults.ROPE_PATCH_VERSIONS.items())
def test_the_versions_that_it_takes(version, is_taken, play_aiter):
    play_aiter(version)
    with contextlib.nullcontext() if is_taken else pytest.warns(match=f"AITER {version} is outside"):
        assert is_taken == import_again(fused_rope).AITER_ROPE_BACKEND


@pytest.mark.parametrize("cause", ["float64", "flag"])
@pytest.mark.parametrize("variant", FORMULAS)
def test_the_native_kernel_is_the_fallback(variant, cause, aiter_calls, native_calls, monkeypatch):
    monkeypatch.setattr(fused_rope, "AITER_ROPE_BACKEND", cause != "flag")
    t, *rest = arguments(variant, "cpu")
    t = t.contiguous().double() if cause == "float64" else t.contiguous()
    for rotate in (function(fused_rope, variant), getattr(fused_rope, BASES[variant]).apply):
        given = [*rest, False] if variant in ("", "_cached") else rest
        assert_near([rotate(t, *given)], [FORMULAS[variant](t.double(), *rest)], 1e-6)
    assert (aiter_calls(), native_calls.total()) == ([], 2)


def assert_native(module, aiter_calls, native_calls):
    t, freqs = arguments("", "cpu")
    assert_near([module.fused_apply_rotary_pos_emb(t, freqs)], [double.plain(t.double(), freqs)], 1e-6)
    assert (aiter_calls(), native_calls.total()) == ([], 1)


@pytest.mark.parametrize("cause", ["switch", "cuda"])
def test_what_keeps_the_native_kernel_from_the_start(cause, aiter_calls, native_calls, monkeypatch):
    if cause == "switch":
        monkeypatch.setenv("USE_ROCM_AITER_ROPE_BACKEND", "0")
    else:
        monkeypatch.setattr(torch.version, "hip", None)
    fresh = import_again(fused_rope)
    assert_native(fresh, aiter_calls, native_calls)
    assert hasattr(fresh, "fused_rope_aiter") == (cause != "cuda")


def test_an_unusable_aiter_keeps_the_native_kernel(unusable_aiter, aiter_calls, native_calls):
    if unusable_aiter == "gfx803" and hasattr(fused_rope, "USE_ROCM_AITER_ROPE_BACKEND"):
        pytest.skip("this Apex imports AITER above the appended block, and dies there")
    is_absent = unusable_aiter == "ModuleNotFoundError"
    with contextlib.nullcontext() if is_absent else pytest.warns(match=unusable_aiter):
        fresh = import_again(fused_rope)
    assert_native(fresh, aiter_calls, native_calls)


@pytest.mark.parametrize("variant", FORMULAS)
def test_enable_and_disable(variant, library, aiter_calls):
    routes = Routes()
    assert library.enable(anywhere=True, rope="torch").to_dict()["hosts"]["apex"]["state"] == "patched"
    check(variant, function(fused_rope, variant), *arguments(variant, "cpu"))
    assert (routes.calls("rope"), aiter_calls()) == ({"torch": 1}, [])
    library.disable()
    check(variant, function(fused_rope, variant), *arguments(variant, "cpu"))
    assert len(aiter_calls()) == 2

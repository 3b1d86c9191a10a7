"""The cases of the Transformer Engine adapter's tests, on a patched TE."""

import importlib.util
import pickle
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformer_engine.pytorch.attention import rope
from transformer_engine.pytorch.attention.dot_product_attention import backends

from tests.adapters.transformer_engine import formulas, stand_in
from tests.patches.patched.plugin import library_lent

# The stand-in is in place already, and a second one would not be the one that TE holds.
with library_lent(), mock.patch.object(stand_in, "prepare"):
    from tests.adapters.transformer_engine.conftest import (
        fork,  # noqa: F401
        kernel_calls,  # noqa: F401
    )
    from tests.adapters.transformer_engine.layers import HEADS, Case, assert_rounding_only
    from tests.adapters.transformer_engine.test_attention import OTHERS, SAME, UNFUSED
    from tests.adapters.transformer_engine.test_rope import FORMS, SHAPES, angles, options_for
    from tests.support import Routes, assert_as_accurate, assert_near, results_and_gradients

pytestmark = pytest.mark.usefixtures("fork")
CASES = {
    name: case
    for name, case in {**UNFUSED, **OTHERS}.items()
    # TE sends no batch with gaps down its unfused path.
    if not case.gap
}


def check_rope(format, form):
    form = dict(form)
    freqs, options = angles("cpu", form.pop("width", 16)), options_for(format, "cpu", **form)
    t = torch.randn(SHAPES[format][::-1]).permute(*range(len(format))[::-1])
    ours = results_and_gradients(lambda t: rope.apply_rotary_pos_emb(t, freqs, fused=True, **options), [t])
    exact = results_and_gradients(lambda t: formulas.rope(t, freqs, **options), [t], torch.float64)
    assert_near(ours, exact, 1e-6)
    return ours


@pytest.mark.parametrize("form", ["plain", "interleaved", "partial"])
@pytest.mark.parametrize("format", SHAPES)
def test_rope_on_aiter(format, form, aiter_calls, kernel_calls):
    assert all(x.is_contiguous() for x in check_rope(format, FORMS[form]))
    kernel = "rope_thd" if format == "thd" else "rope"
    assert (aiter_calls(), kernel_calls) == ([f"{kernel}_fwd_impl", f"{kernel}_bwd_impl"], {})


@pytest.mark.parametrize("form", ["start positions", "context parallel"])
@pytest.mark.parametrize("format", SHAPES)
def test_rope_outside_the_guard(format, form, aiter_calls, kernel_calls):
    t, freqs, options = torch.randn(SHAPES[format]), angles("cpu"), options_for(format, "cpu", **FORMS[form])
    out = rope.apply_rotary_pos_emb(t, freqs, fused=True, **options)
    assert_near([out], [formulas.rope(t.double(), freqs, **options)], 1e-6)
    assert (aiter_calls(), kernel_calls) == ([], {"fused_rope_forward": 1})


def test_the_gradient_of_a_sum(aiter_calls):
    t, freqs = torch.randn(SHAPES["sbhd"], requires_grad=True), angles("cpu")
    ours = torch.autograd.grad(rope.apply_rotary_pos_emb(t, freqs, fused=True).sum(), t)
    assert_near(ours, torch.autograd.grad(formulas.rope(t.double(), freqs).sum(), t), 1e-6)
    assert len(aiter_calls()) == 2


def import_again(module):
    fresh = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(fresh)
    return fresh


@pytest.mark.parametrize("cause", ["unset", "0", "cuda"])
def test_nothing_changes_unless_asked_for_on_rocm(cause, monkeypatch):
    monkeypatch.setenv("AITER_TRITON_ONLY", "1")
    if cause == "cuda":
        monkeypatch.setattr(torch.version, "hip", None)
    else:
        for switch in ("NVTE_USE_AITER_ROPE", "NVTE_USE_TORCH_AOTRITON"):
            monkeypatch.setenv(switch, "0") if cause == "0" else monkeypatch.delenv(switch)
        unfused = backends.UnfusedDotProductAttention.__base__
        assert backends.with_aotriton(unfused) is unfused
    function = import_again(rope).FusedRoPEFunc
    assert (function.__base__, function.has_aiter_rope()) == (torch.autograd.Function, False)


@pytest.mark.parametrize(
    ("state", "cause"),
    [("absent", "not installed"), ("raises", "rocminfo failed"), ("swallows", "without its HIP ops")],
)
def test_an_unusable_aiter_is_an_error(state, cause, monkeypatch):
    monkeypatch.delitem(sys.modules, "aiter")
    monkeypatch.setenv("AITER_DOUBLE_IMPORT", state)
    if state == "absent":
        monkeypatch.setattr(sys, "path", sys.path[:0])
    with pytest.raises(RuntimeError, match=f"NVTE_USE_AITER_ROPE is on, but .*{cause}"):
        import_again(rope)


def skip_unless_unfused_takes(case):
    if case.format == "thd" and not hasattr(backends, "ConvertTHDtoBSHD"):
        pytest.skip("this TE sends no thd call down its unfused path")


@pytest.mark.parametrize("torch_release", ["2.8", "2.9", "2.13"])
@pytest.mark.parametrize("name", CASES)
def test_attention_on_aotriton(name, rocm):
    case = CASES[name]
    skip_unless_unfused_takes(case)
    inputs, layer = case.inputs("cpu"), case.layer()
    ours, exact = case.results(inputs, layer), case.exact_results(inputs)
    assert rocm.launches
    assert_rounding_only(ours, exact, case.dtype)
    if name in UNFUSED:
        layer.unfused_attention.__class__ = type(layer.unfused_attention).__base__
        assert_as_accurate(ours[:4], case.results(inputs, layer)[:4], exact[:4])


def test_lengths_from_a_padding_mask(rocm):
    case = Case(mask="padding_causal", lengths=SAME)
    inputs, mask = case.inputs("cpu"), torch.arange(12) >= torch.tensor(SAME[0]).view(3, 1, 1, 1)
    layer = replace(case, lengths=None).layer()
    for padding, is_routed in ((mask, True), (mask.flip(-1), False)):
        rocm.launches.clear()
        out = layer(*inputs, attention_mask=padding)
        plain = type(layer.unfused_attention).__base__(16**-0.5)
        options = {"qkv_layout": "bshd_bshd_bshd", "attn_mask_type": case.mask, "attention_mask": padding}
        assert_rounding_only([out], [plain({}, *(x.float() for x in inputs), **options)])
        assert bool(rocm.launches) == is_routed


def test_a_bias_that_hides_a_row_with_a_finite_number_stays_unfused(rocm):
    case = Case(bias=(3, 1), dtype=torch.bfloat16)
    inputs = case.inputs("cpu")
    inputs[3][0, :, :, :4] = -1e9
    case.results(inputs)
    assert not rocm.launches


def test_dropout_is_drawn_once_for_both_passes(rocm):
    case = Case()
    q, k, v = case.inputs("cpu")
    layer, gradient = case.layer(attention_dropout=0.5), torch.randn(3, 12, 64).half()
    out = layer(q, k, v.requires_grad_())
    # The output is linear in the values, for one and the same mask.
    through_values = (torch.autograd.grad(out, v, gradient)[0].double() * v).sum()
    assert abs(through_values - (out.double() * gradient).sum()) < 0.1
    assert (out - layer.eval()(q, k, v)).abs().max() > 0.5
    assert len(rocm.launches) == 3


@pytest.mark.parametrize("case", [Case(key_heads=HEADS), Case(dtype=torch.float32)])
def test_other_calls_stay_with_te(case, rocm):
    inputs = case.inputs("cpu")
    assert_rounding_only(case.results(inputs), case.exact_results(inputs))
    assert not rocm.launches


def test_the_subclasses_pickle_by_their_old_names():
    for subclass in (rope.FusedRoPEFunc, backends.UnfusedDotProductAttention):
        assert pickle.loads(pickle.dumps(subclass)) is subclass


def test_enable_and_disable(library, aiter_calls, rocm, monkeypatch):
    monkeypatch.delenv("NVTE_USE_AITER_ROPE")
    routes = Routes()
    assert library.enable(anywhere=True).to_dict()["hosts"]["transformer_engine"]["state"] == "patched"
    check_rope("sbhd", FORMS["plain"])
    assert (routes.calls("rope"), len(aiter_calls())) == ({"host": 1}, 2)
    check_rope("bshd", FORMS["context parallel"])
    assert (routes.calls("rope"), aiter_calls()) == ({"host": 1, "triton": 1}, [])
    Case().check("cpu")
    assert (routes.calls("attention"), rocm.launches) == ({"torch": 1}, [])
    library.disable()
    Case().check("cpu")
    assert rocm.launches


def test_torch_compile_keeps_the_results():
    t, freqs = torch.randn(SHAPES["sbhd"]), angles("cpu")
    with torch.no_grad():
        out = torch.compile(lambda t: rope.apply_rotary_pos_emb(t, freqs, fused=True), backend="eager")(t)
    assert_near([out], [formulas.rope(t.double(), freqs)], 1e-6)

"""The cases of the Transformer Engine adapter's tests, on a patched TE."""

import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformer_engine.pytorch.attention import rope, rope_aiter
from transformer_engine.pytorch.attention.dot_product_attention import backends, torch_aotriton

from tests.adapters.transformer_engine import formulas, stand_in
from tests.patches.patched.plugin import import_again, library_lent

# The stand-in is in place already, and a second one would not be the one that TE holds.
with library_lent(), mock.patch.object(stand_in, "prepare"):
    from tests import known_faults
    from tests.adapters.transformer_engine.attention.test_wrappers import OTHERS, SAME, UNFUSED
    from tests.adapters.transformer_engine.conftest import (
        fork,  # noqa: F401
        kernel_calls,  # noqa: F401
    )
    from tests.adapters.transformer_engine.layers import HEADS, Case, assert_rounding_only
    from tests.adapters.transformer_engine.rope.test_wrappers import FORMS, SHAPES, angles, options_for
    from tests.support import Routes, assert_as_accurate, assert_near, results_and_gradients

pytestmark = pytest.mark.usefixtures("fork")
# TE sends no batch with gaps down its unfused path.
CASES = {name: case for name, case in {**UNFUSED, **OTHERS}.items() if not case.gap}
CASES["padded window"] = Case("sbhd", "padding_causal", lengths=SAME, window=(2, 0))
CASES["square band"] = Case(mask="no_mask", window=(2, 3))
CASES["thd, empty on both sides"] = Case("thd", "padding_causal", lengths=((4, 0, 6), (4, 0, 6)))
SERVED = {
    "grouped",
    "sbhd in bf16",
    "narrow values",
    "padding",
    "sbhd padding",
    "thd",
    "thd, empty on both sides",
}
SERVED_FROM_TORCH_2_11 = {"window", "own key only", "padded window", "square band"}


def check_rope(format, form):
    form = dict(form)
    freqs, options = angles("cpu", form.pop("width", 16)), options_for(format, "cpu", **form)
    t = torch.randn(SHAPES[format][::-1]).permute(*range(len(format))[::-1])
    ours = results_and_gradients(lambda t: rope.apply_rotary_pos_emb(t, freqs, fused=True, **options), [t])
    exact = results_and_gradients(lambda t: formulas.rope(t, freqs, **options), [t], torch.float64)
    assert_near(ours, exact, 1e-6)
    return ours


@pytest.mark.parametrize("form", ["plain", "interleaved", "partial"])
@pytest.mark.parametrize("format", ["sbhd", "bshd"])
def test_rope_on_aiter(format, form, aiter_calls, kernel_calls):
    assert all(x.is_contiguous() for x in check_rope(format, FORMS[form]))
    assert (aiter_calls(), kernel_calls) == (["rope_fwd_impl", "rope_bwd_impl"], {})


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


@pytest.mark.parametrize(
    ("shape", "table"),
    [
        *(((6, 3, 2, 16), table) for table in ((5, 1, 1, 16), (6, 3, 1, 16), (6, 1, 1, 32), (6, 1, 1, 7))),
        *((shape, (2**10, 1, 1, 2)) for shape in ((0, 1, 1, 2), (1, 2**16, 1, 2), (2**10, 2**14, 1, 2))),
        ((2**10, 2**10, 32, 16), (2**10, 1, 1, 2)),
    ],
)
def test_shapes_that_aiter_would_get_wrong_go_to_te(shape, table, aiter_calls):
    with mock.patch.object(rope.tex, "fused_rope_forward", return_value=torch.zeros(1)) as native:
        rope.apply_rotary_pos_emb(torch.zeros(()).expand(shape), torch.zeros(table), fused=True)
    assert (aiter_calls(), native.call_count) == ([], 1)


@known_faults.each(known_faults.AITER_ROPE)
def test_known_faults_of_aiter(row, play_aiter, aiter_calls):
    play_aiter(*row.machine)
    row.check(lambda x, angles: rope.apply_rotary_pos_emb(x, angles[:, None, None], "bshd", fused=True))
    assert len(aiter_calls()) == 2 * ("transformer_engine" in row.served_by)


@known_faults.each(known_faults.AITER_ROPE_SIZES)
def test_sizes_of_rope(row, play_aiter):
    play_aiter(*row.machine)
    freqs = torch.empty(row.tokens, 1, 1, 2, device="meta")
    assert rope_aiter._can_use_aiter(row.tensor(), freqs, "bshd") == ("transformer_engine" in row.served_by)


@pytest.mark.parametrize(("version", "is_taken"), known_faults.ROPE_PATCH_VERSIONS.items())
def test_the_versions_that_rope_takes(version, is_taken, play_aiter):
    play_aiter(version)
    if is_taken:
        assert import_again(rope).FusedRoPEFunc.has_aiter_rope()
    else:
        with pytest.raises(RuntimeError, match=f"AITER {version} is outside the supported"):
            import_again(rope)


class TestKnownFaultsOfAotriton:
    @pytest.fixture
    def torch_release(self, row):
        return row.machine

    @known_faults.each(known_faults.AOTRITON)
    def test_attention(self, row, rocm):
        case, layer = row.case, backends.UnfusedDotProductAttention(row.case.dims[0] ** -0.5)
        mask, format, bounds = "causal_bottom_right" if case.options else "no_mask", "bshd", {}
        if isinstance(case.queries, tuple):
            mask, format = f"padding_{mask}".removesuffix("_no_mask"), "thd"
            bounds = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), torch.tensor(case.queries).int())
        options = {"qkv_layout": "_".join([format] * 3), "window_size": case.options.get("window"), **bounds}

        def unfused(self, cache, *qkv, **options):
            return case.formula(*(x.float() for x in qkv)).flatten(-2).to(row.dtype)

        with mock.patch.object(type(layer).__base__, "forward", unfused):
            row.check(lambda *qkv: layer({}, *qkv, attn_mask_type=mask, **options).unflatten(-1, (2, -1)))
        assert rocm.launches == ["flash"] * 2 * ("transformer_engine" in row.served_by)


@pytest.mark.parametrize("cause", ["unset", "0", "cuda"])
def test_nothing_changes_unless_asked_for_on_rocm(cause, monkeypatch):
    if cause == "cuda":
        monkeypatch.setattr(torch.version, "hip", None)
    else:
        for switch in ("NVTE_USE_AITER_ROPE", "NVTE_USE_TORCH_AOTRITON"):
            monkeypatch.setenv(switch, "0") if cause == "0" else monkeypatch.delenv(switch)
    assert import_again(backends).UnfusedDotProductAttention.__base__ is torch.nn.Module
    function = import_again(rope).FusedRoPEFunc
    assert (function.__base__, function.has_aiter_rope()) == (torch.autograd.Function, False)


def test_an_unusable_aiter_is_an_error(unusable_aiter):
    with pytest.raises(RuntimeError, match=f"NVTE_USE_AITER_ROPE is on, but .*({unusable_aiter})"):
        import_again(rope)


def without_the_patch(layer):
    layer.unfused_attention.__class__ = type(layer.unfused_attention).__base__
    return layer


@pytest.mark.parametrize("torch_release", ["2.6", "2.9", "2.11", "main"])
@pytest.mark.parametrize("name", CASES)
def test_attention(name, rocm):
    case = CASES[name]
    if case.format == "thd" and not hasattr(backends, "ConvertTHDtoBSHD"):
        pytest.skip("this TE sends no thd call down its unfused path")
    inputs = case.inputs("cpu")
    is_served = name in SERVED or (name in SERVED_FROM_TORCH_2_11 and rocm.build.torch >= (2, 11))
    if is_served and not (rocm.build.torch == (2, 9) and case.mask.startswith("padding_causal")):
        ours, exact = case.results(inputs), case.exact_results(inputs)
        assert rocm.launches == ["flash", "flash"]
        assert_rounding_only(ours, exact, case.dtype)
        if name in UNFUSED:
            assert_as_accurate(ours, case.results(inputs, without_the_patch(case.layer())), exact)
    else:
        with mock.patch.object(backends.UnfusedDotProductAttention.__base__, "forward") as unfused:
            assert case.run(case.layer(), *inputs) is unfused.return_value
        assert not rocm.launches


@pytest.mark.parametrize("cause", ["CK", "selector", "images", "version", "determinism"])
def test_what_torch_would_get_wrong_silently_stays_unfused(cause, rocm, monkeypatch):
    if cause == "CK":
        rocm.library = "Ck"
    elif cause == "selector":
        rocm.selector_accepts = False
    elif cause == "images":
        rocm.images.rename(rocm.images.with_name("amd-gfx120x"))
    elif cause == "version":
        next(rocm.images.parents[1].glob("lib*")).unlink()
    else:
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    inputs, layer = Case().inputs("cpu"), Case().layer()
    ours = Case().results(inputs, layer)
    assert all(map(torch.equal, ours, Case().results(inputs, without_the_patch(layer))))
    assert not rocm.launches


def test_the_version_in_the_header_of_a_wheel(rocm, tmp_path):
    next(tmp_path.glob("lib/lib*")).rename(tmp_path / "lib/libaotriton_v2.so")
    (tmp_path / "include/aotriton").mkdir(parents=True)
    (tmp_path / "include/aotriton/config.h").write_text("#define AOTRITON_VERSION_MINOR 12\n")
    assert torch_aotriton._get_aotriton_version() == (0, 12, 0)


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


def test_the_subclasses_pickle():
    for subclass in (rope.FusedRoPEFunc, backends.UnfusedDotProductAttention):
        assert pickle.loads(pickle.dumps(subclass)) is subclass


def test_enable_and_disable(library, aiter_calls, rocm, monkeypatch):
    monkeypatch.delenv("NVTE_USE_AITER_ROPE")
    routes = Routes()
    report = library.enable(anywhere=True, rope="torch", attention="torch")
    assert report.to_dict()["hosts"]["transformer_engine"]["state"] == "patched"
    check_rope("sbhd", FORMS["plain"])
    assert (routes.calls("rope"), aiter_calls()) == ({"torch": 1}, [])
    Case().check("cpu")
    assert (routes.calls("attention"), rocm.launches) == ({"torch": 1}, [])
    library.enable(anywhere=True)
    check_rope("sbhd", FORMS["plain"])
    assert (routes.calls("rope"), len(aiter_calls())) == ({"torch": 1, "host": 1}, 2)
    library.disable()
    Case().check("cpu")
    assert rocm.launches


def test_torch_compile_keeps_the_results():
    t, freqs = torch.randn(SHAPES["sbhd"]), angles("cpu")
    with torch.no_grad():
        out = torch.compile(lambda t: rope.apply_rotary_pos_emb(t, freqs, fused=True), backend="eager")(t)
    assert_near([out], [formulas.rope(t.double(), freqs)], 1e-6)

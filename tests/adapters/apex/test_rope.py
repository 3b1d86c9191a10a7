"""Apex's fused RoPE on our back ends."""

import importlib

import pytest
import torch

import rocm_accel
from tests.adapters.apex import double
from tests.doubles.aiter_machine.modules import calls
from tests.support import Scaling, assert_near, results_and_gradients

FORMULAS = {"": double.plain, "_cached": double.cached, "_thd": double.packed, "_2d": double.image}


def arguments(variant, device, width=16, dtype=torch.float32):
    """The tensor has its axes in reverse order in memory, and the two columns of a pair differ."""

    def random(*shape):
        return torch.randn(shape, device=device)

    def strided(*shape):
        return random(*shape[::-1]).to(dtype).permute(*range(len(shape))[::-1])

    if variant == "_thd":
        bounds = torch.tensor([0, 2, 2, 9], dtype=torch.int32, device=device)
        return strided(9, 3, 16), bounds, random(8, 1, 1, width)
    if variant == "_2d":
        return strided(2, 6, 3, 16), 2, 3, *(random(1, size, 1, 8).to(dtype) for size in (4, 4, 5, 5))
    tables = [random(5, 1, 1, width).to(dtype) for _ in range(2)] if variant else [random(5, 1, 1, width)]
    return strided(5, 2, 3, 16), *tables


def function(apex, variant):
    return getattr(apex, f"fused_apply_rotary_pos_emb{variant}")


def status():
    return rocm_accel.report().to_dict()["hosts"]["apex"]


@pytest.mark.parametrize(("width", "dtype"), [(16, torch.float32), (8, torch.float16)])
@pytest.mark.parametrize("variant", FORMULAS)
def test_every_variant(variant, width, dtype, apex, native_calls, device, routes):
    t, *rest = arguments(variant, device, width, dtype)
    imported_early = function(apex, variant)
    exact = results_and_gradients(lambda t: FORMULAS[variant](t, *rest), [t], torch.float64)
    assert_near([imported_early(t.double().contiguous(), *rest)], exact[:1], 1e-12)
    rocm_accel.enable(anywhere=True, strict=True)
    ours = results_and_gradients(lambda t: imported_early(t, *rest), [t])
    assert_near(ours, exact, 2 * torch.finfo(dtype).eps)
    assert all(x.is_contiguous() and x.dtype == dtype for x in ours)
    assert (routes.calls("rope"), native_calls.total()) == ({"triton": 1}, 1)


def test_a_repeated_call_under_a_user_s_mode_is_the_host_s(apex, native_calls, device, routes):
    t, angles = arguments("", device)
    rocm_accel.enable(anywhere=True)
    expected = function(apex, "")(t := t.contiguous(), angles)
    with Scaling():
        assert_near([function(apex, "")(t, angles)], [expected], 1e-6)
    assert (routes.calls("rope"), native_calls.total()) == ({"triton": 1, "host": 1}, 1)


def test_unrotated_channels_pass_through_exactly(apex, device, routes):
    t, angles = arguments("", device, width=4)
    grad = torch.randn_like(t)
    rocm_accel.enable(anywhere=True)
    out = function(apex, "")(t.requires_grad_(), angles)
    assert torch.equal(out[..., 4:], t[..., 4:])
    assert torch.equal(torch.autograd.grad(out, t, grad)[0][..., 4:], grad[..., 4:])
    assert routes.calls("rope") == {"triton": 1}


@pytest.mark.parametrize("variant", ["", "_cached"])
def test_transposed_output_memory_holds_for_the_gradient_too(variant, apex, device, routes):
    t, *tables = arguments(variant, device)
    t = t.contiguous().requires_grad_()
    rocm_accel.enable(anywhere=True)
    out = function(apex, variant)(t, *(x.requires_grad_() for x in tables), transpose_output_memory=True)
    gradient, *table_gradients = torch.autograd.grad(out.sum(), [t, *tables], allow_unused=True)
    exact = FORMULAS[variant](t.double(), *(x.detach() for x in tables))
    assert_near([out.detach(), gradient], [exact.detach(), *torch.autograd.grad(exact.sum(), t)], 1e-6)
    assert all(x.transpose(0, 1).is_contiguous() for x in (out, gradient))
    assert table_gradients == [None] * len(tables)
    assert routes.calls("rope") == {"triton": 1}


@pytest.mark.parametrize("variant", FORMULAS)
def test_every_variant_on_aiter(variant, apex, aiter, no_child_trial, routes):
    aiter()
    t, *rest = arguments(variant, "cpu")
    rocm_accel.enable(rope="aiter", strict=True)
    ours = results_and_gradients(lambda t: function(apex, variant)(t, *rest), [t])
    assert_near(ours, results_and_gradients(lambda t: FORMULAS[variant](t, *rest), [t], torch.float64), 1e-6)
    assert [name for name, _ in calls[-2:]] == [f"rope{variant}_{way}_impl" for way in ("fwd", "bwd")]
    assert routes.calls("rope") == {"aiter": 1}


def test_the_classes_of_apex_own_aiter_path_are_routed_too(apex, device, routes):
    if not hasattr(apex, "AITER_ROPE_BACKEND"):
        pytest.skip("this layout has no AITER path")
    apex.AITER_ROPE_BACKEND = True
    rocm_accel.enable(anywhere=True)
    for variant, formula in FORMULAS.items():
        t, *rest = arguments(variant, device)
        assert_near([function(apex, variant)(t, *rest)], [formula(t.double(), *rest)], 1e-6)
    assert routes.calls("rope") == {"triton": 4}


@pytest.mark.parametrize(
    ("variant", "position", "spoil", "message"),
    [
        ("", 0, lambda t: t[0], r"t must be \[s, b, h, d\]"),
        ("", 1, lambda freqs: freqs[:4], "freqs has 4 positions, but t has 5"),
        ("", 1, lambda freqs: freqs.repeat(2, 1, 1, 1), "freqs has 10 positions"),
        ("", 1, lambda freqs: freqs.repeat(1, 2, 1, 1), r"freqs must be \[s, 1, 1, r\]"),
        ("", 1, lambda freqs: freqs.repeat(1, 1, 1, 2), "32 columns, but t has only 16"),
        ("", 1, torch.Tensor.half, "freqs must be torch.float32"),
        ("_cached", 2, lambda sin: sin[..., :8], "same number of columns"),
        ("_cached", 2, torch.Tensor.half, "sin_ must be torch.float32"),
        ("_thd", 1, torch.Tensor.long, "cu_seqlens must be torch.int32"),
        ("_thd", 1, lambda bounds: bounds[None], r"cu_seqlens must be \[b \+ 1\]"),
        (
            "_2d",
            slice(3, 5),
            lambda tables: [x[:, :1] for x in tables],
            r"cos_h must be \[1, at least 2, 1, 8\]",
        ),
        ("_2d", slice(5, 7), lambda tables: [x[..., :4] for x in tables], "cos_w must be"),
    ],
)
def test_what_the_native_kernel_rejects_is_an_error(
    variant, position, spoil, message, apex, native_calls, device
):
    given = list(arguments(variant, device))
    given[position] = spoil(given[position])
    for options in ({"anywhere": True}, {"anywhere": True, "rope": "torch"}, {}):
        rocm_accel.enable(**options)
        with pytest.raises(RuntimeError, match=message):
            function(apex, variant)(*given)
    assert not native_calls


def test_enable_before_the_import_then_disable(installed, native_calls, device, routes):
    rocm_accel.enable(anywhere=True)
    assert status()["state"] == "waiting"
    apex = importlib.import_module(double.MODULE)
    assert status()["state"] == "patched"
    apex.fused_apply_rotary_pos_emb(*arguments("", device))
    rocm_accel.disable()
    apex.fused_apply_rotary_pos_emb(*arguments("", device))
    assert (routes.calls("rope"), native_calls.total()) == ({"triton": 1}, 1)
    assert not any("apply" in vars(value) for value in vars(apex).values() if isinstance(value, type))


def test_a_patch_made_over_ours_survives_disable(apex, native_calls, device):
    rocm_accel.enable(anywhere=True)
    function_class = getattr(apex, "FusedRoPEFuncApex", apex.FusedRoPEFunc)
    ours = function_class.apply
    function_class.apply = lambda *args: ours(*args) * 0
    rocm_accel.disable()
    assert not apex.fused_apply_rotary_pos_emb(*arguments("", device)).any()
    assert native_calls.total() == 1


def test_apex_own_switch_keeps_its_native_kernel(apex, native_calls, device, routes, monkeypatch):
    monkeypatch.setenv("USE_ROCM_AITER_ROPE_BACKEND", "0")
    rocm_accel.enable(anywhere=True)
    apex.fused_apply_rotary_pos_emb(*arguments("", device))
    assert (routes.calls("rope"), native_calls.total()) == ({}, 1)
    assert (status()["state"], status()["reason"]) == ("off", "USE_ROCM_AITER_ROPE_BACKEND is off")
    monkeypatch.setenv("USE_ROCM_AITER_ROPE_BACKEND", "2")
    with pytest.raises(ValueError, match="USE_ROCM_AITER_ROPE_BACKEND='2' is not a switch"):
        rocm_accel.enable()


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize(
    ("folder", "reason"),
    [("optimizers", "this Apex has no apex.transformer"), ("views", "unrelated package")],
)
def test_an_apex_with_nothing_to_patch_is_reported(folder, reason, imported, site):
    (site / "apex" / folder).mkdir(parents=True)
    (site / "apex" / "__init__.py").touch()
    importlib.invalidate_caches()
    if imported:
        importlib.import_module("apex")
    rocm_accel.enable()
    assert status()["state"] == "unsupported"
    assert reason in status()["reason"]


def test_an_unknown_class_layout_is_left_whole(site):
    double.install(site, double.source(False).replace("cos_w", "cos_x"))
    apex = importlib.import_module(double.MODULE)
    rocm_accel.enable(anywhere=True)
    assert status()["state"] == "unsupported"
    assert "without cos_w" in status()["reason"]
    assert "apply" not in vars(apex.FusedRoPEFunc)

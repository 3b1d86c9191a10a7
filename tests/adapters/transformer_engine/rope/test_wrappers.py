"""TE's fused RoPE on our back ends."""

import functools
import sys

import pytest
import torch
import transformer_engine
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb as imported_early

import rocm_accel
from rocm_accel.adapters.transformer_engine.rope import wrappers as adapter
from rocm_accel.ops.rope.backends.pytorch import TorchRope
from rocm_accel.reporting.reasons import unsupported
from tests.adapters.transformer_engine import formulas
from tests.support import assert_near, results_and_gradients

module = sys.modules[imported_early.__module__]
needs_qkv = pytest.mark.skipif(not hasattr(module, "FusedQKVRoPEFunc"), reason="from TE 2.8")
SHAPES = {"sbhd": (6, 3, 2, 16), "bshd": (3, 6, 2, 16), "thd": (12, 2, 16)}
FORMS = {
    "plain": {},
    "interleaved": {"interleaved": True},
    "partial": {"width": 8},
    "start positions": {"starts": True},
    "context parallel": {"cp_size": 2, "cp_rank": 0},
    "everything": {"interleaved": True, "width": 12, "starts": True, "cp_size": 2, "cp_rank": 1},
}


def angles(device, width=16):
    """TE reads every column, so the two of a pair differ here."""
    return torch.randn(20, 1, 1, width, device=device) * 3


def options_for(format, device, starts=False, **options):
    if starts:
        options["start_positions"] = torch.tensor([3, 0, 7], dtype=torch.int32, device=device)
    if format == "thd":
        options["cu_seqlens"] = formulas.bounds([2, 6, 4], device) * options.get("cp_size", 1)
    return {"tensor_format": format, **options}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("format", SHAPES)
def test_every_form(format, form, device, routes, kernel_calls):
    form = dict(form)
    freqs = angles(device, form.pop("width", 16))
    options = options_for(format, device, **form)
    t = torch.randn(SHAPES[format][::-1], device=device).permute(*range(len(format))[::-1])
    rocm_accel.enable(anywhere=True, strict=True)
    ours = results_and_gradients(lambda t: module.FusedRoPEFunc.apply(
        t, freqs, options.get("start_positions"), format, options.get("interleaved", False),
        options.get("cu_seqlens"), options.get("cp_size", 1), options.get("cp_rank", 0),
    ), [t])  # fmt: skip
    assert_near(
        ours, results_and_gradients(lambda t: formulas.rope(t, freqs, **options), [t], torch.float64), 1e-6
    )
    assert all(x.is_contiguous() for x in ours)
    assert (routes.calls("rope"), kernel_calls) == ({"triton": 1}, {})


@pytest.mark.parametrize("format", SHAPES)
def test_a_function_imported_earlier_matches_the_unfused_path(format, device, routes):
    t, freqs = torch.randn(SHAPES[format], device=device), angles(device, 8).half().requires_grad_()
    options = options_for(format, device, interleaved=True, cp_size=2, cp_rank=1)
    unfused = results_and_gradients(lambda t: imported_early(t, freqs.float(), **options), [t])
    rocm_accel.enable(anywhere=True)
    assert_near(
        results_and_gradients(lambda t: imported_early(t, freqs, fused=True, **options), [t]), unfused, 1e-6
    )
    assert not imported_early(t, freqs, fused=True, **options).requires_grad
    assert routes.calls("rope") == {"triton": 2}


@needs_qkv
@pytest.mark.parametrize("form", ["plain", "start positions", "context parallel", "everything"])
@pytest.mark.parametrize("format", ["sbhd", "bshd"])
def test_packed_qkv(format, form, device, routes):
    form = dict(FORMS[form])
    width = form.pop("width", 16)
    q_freqs, k_freqs, options = (
        angles(device, width),
        angles(device, width),
        options_for(format, device, **form),
    )
    qkv, sizes = torch.randn(*SHAPES[format][:3], 80, device=device), [48, 16, 16]

    def fused(qkv):
        return module.FusedQKVRoPEFunc.apply(
            qkv, q_freqs, k_freqs, sizes, options.get("start_positions"), format,
            options.get("interleaved", False), options.get("cp_size", 1), options.get("cp_rank", 0),
        )  # fmt: skip

    def exact(qkv):
        q, k, v = qkv.split(sizes, 3)
        q = q.reshape(*q.shape[:2], -1, 16)
        return formulas.rope(q, q_freqs, **options), formulas.rope(k, k_freqs, **options), v

    rocm_accel.enable(anywhere=True, strict=True)
    ours = results_and_gradients(fused, [qkv])
    assert_near(ours, results_and_gradients(exact, [qkv], torch.float64), 1e-6)
    assert all(x.is_contiguous() and x.untyped_storage().data_ptr() != qkv.data_ptr() for x in ours)
    assert routes.calls("rope") == {"triton": 1}


def test_a_sum_as_the_loss_and_disable_between_the_passes(device):
    t, freqs = torch.randn(SHAPES["sbhd"], device=device, requires_grad=True), angles(device)
    rocm_accel.enable(anywhere=True)
    loss = imported_early(t, freqs, fused=True).sum()
    rocm_accel.disable()
    assert_near(
        torch.autograd.grad(loss, t), torch.autograd.grad(formulas.rope(t.double(), freqs).sum(), t), 1e-6
    )
    assert "apply" not in vars(module.FusedRoPEFunc)


@pytest.mark.parametrize(
    ("freqs_shape", "options", "reason"),
    [
        ((5, 1, 1, 16), {}, "fewer positions"),
        ((6, 1, 1, 18), {}, "more than 16"),
        ((6, 3, 1, 16), {}, r"not \[positions, 1, 1, channels\]"),
        ((20, 1, 1, 16), {"cp_size": 2, "cp_rank": 2}, "cp_rank is 2"),
        ((20, 1, 1, 16), {"start_positions": torch.zeros(3)}, "not a vector of integers"),
    ],
)
def test_malformed_calls_reach_no_kernel_of_ours(freqs_shape, options, reason, device):
    rocm_accel.enable(anywhere=True, strict=True)
    with pytest.raises(RuntimeError, match=reason):
        imported_early(
            torch.ones(SHAPES["sbhd"], device=device),
            torch.ones(freqs_shape, device=device),
            fused=True,
            **options,
        )


def replace_function(monkeypatch, forward, **attributes):
    members = {name: staticmethod(value) for name, value in {"forward": forward, **attributes}.items()}
    monkeypatch.setattr(module, "FusedRoPEFunc", type("FusedRoPEFunc", (torch.autograd.Function,), members))
    return module.FusedRoPEFunc


def test_an_unknown_argument_leaves_the_call_to_te(device, routes, monkeypatch):
    def forward(ctx, t, freqs, tensor_format="sbhd", cu_seqlens=None, cp_size=1, cp_rank=0, gain=1.0):
        return formulas.rope(t, freqs) * gain

    function = replace_function(monkeypatch, forward)
    t, freqs = torch.randn(SHAPES["sbhd"], device=device), angles(device)
    rocm_accel.enable(anywhere=True)
    # These are also the parameters of TE 2.2, which ignores context parallelism on dense tensors.
    outs = [function.apply(t, freqs, "sbhd", None, 2, 1, gain) / gain for gain in (1.0, 2.0)]
    assert_near(outs, [formulas.rope(t.double(), freqs)] * 2, 1e-6)
    assert routes.calls("rope") == {"triton": 1, "host": 1}
    assert "gain" in routes.reasons("rope")


def test_an_unknown_signature_or_version_is_unsupported(monkeypatch):
    replace_function(monkeypatch, lambda ctx, x, table: x)
    host = rocm_accel.enable().to_dict()["hosts"]["transformer_engine"]
    assert (host["state"], "without t, freqs" in host["reason"]) == ("unsupported", True)
    rocm_accel.disable()
    monkeypatch.setattr(transformer_engine, "__version__", "2.1.0+abc")
    assert (
        rocm_accel.enable().to_dict()["hosts"]["transformer_engine"]["reason"] == "needs a version >=2.2,<3"
    )


@pytest.mark.parametrize("active", [True, False])
def test_a_fork_with_its_own_aiter_rope_rotates_once(active, device, routes, monkeypatch):
    def forward(ctx, t, freqs, start_positions, tensor_format, interleaved, cu_seqlens, cp_size, cp_rank):
        return formulas.rope(t, freqs, tensor_format)

    replace_function(monkeypatch, forward, has_aiter_rope=lambda: active)
    notes = rocm_accel.enable(anywhere=True).to_dict()["hosts"]["transformer_engine"]["notes"]
    assert "its own AITER RoPE" in notes[0]
    for format in ("sbhd", "bshd"):
        t, freqs = torch.randn(SHAPES[format], device=device), angles(device)
        out = imported_early(t, freqs, tensor_format=format, fused=True)
        assert_near([out], [formulas.rope(t.double(), freqs, format)], 1e-6)
    assert routes.calls("rope") == ({"host": 1, "triton": 1} if active else {"triton": 2})


def test_torch_compile_keeps_the_results(device):
    t, freqs = torch.randn(SHAPES["sbhd"], device=device), angles(device)
    rocm_accel.enable(anywhere=True)
    with torch.no_grad():
        out = torch.compile(lambda t: imported_early(t, freqs, fused=True), backend="eager")(t)
    assert_near([out], [formulas.rope(t.double(), freqs)], 1e-6)


def test_the_module_path_of_2_2(device, routes, monkeypatch):
    monkeypatch.delitem(sys.modules, module.__name__)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.dot_product_attention.rope", module)
    t, freqs = torch.randn(SHAPES["sbhd"], device=device), angles(device)
    rocm_accel.enable(anywhere=True)
    assert_near([imported_early(t, freqs, fused=True)], [formulas.rope(t.double(), freqs)], 1e-6)
    assert routes.calls("rope") == {"triton": 1}


def test_unrotated_channels_pass_through_exactly(device, routes):
    t, grad = torch.randn(2, 3, 2, 2, 80, device=device)
    rocm_accel.enable(anywhere=True)
    out = imported_early(t.requires_grad_(), angles(device, 20), fused=True)
    assert torch.equal(out[..., 20:], t[..., 20:])
    assert torch.equal(torch.autograd.grad(out, t, grad)[0][..., 20:], grad[..., 20:])
    assert routes.calls("rope") == {"triton": 1}


@pytest.mark.parametrize(("question", "translated"), [("refusals", 2), ("check_call", 4)])
def test_a_call_that_is_te_s_for_its_kind_is_translated_once(
    device, routes, kernel_calls, monkeypatch, question, translated
):
    """check_call may look at a call's values, so it is not remembered."""
    answers = {
        "refusals": lambda self, kind, baseline: [unsupported("narrow")] * (kind.head_dim < 16),
        "check_call": lambda self, call: unsupported("narrow") if call.first.shape[-1] < 16 else None,
    }
    monkeypatch.setattr(TorchRope, question, answers[question])
    translations, translate = [], adapter.translate
    monkeypatch.setattr(adapter, "translate", lambda *args: translations.append(1) or translate(*args))
    rocm_accel.enable(anywhere=True, rope="torch")
    freqs = torch.randn(4, 1, 1, 8, device=device)
    for width in (8, 8, 16, 8):
        module.apply_rotary_pos_emb(torch.randn(4, 2, 2, width, device=device), freqs, fused=True)
    assert routes.calls("rope") == {"host": 3, "torch": 1}
    assert (kernel_calls["fused_rope_forward"], len(translations)) == (3, translated)


@pytest.mark.parametrize("format", ["sbhd", "thd"])
def test_a_repeated_call_skips_translation_and_sees_new_values(device, routes, monkeypatch, format):
    translations, translate = [], adapter.translate
    monkeypatch.setattr(adapter, "translate", lambda *args: translations.append(1) or translate(*args))
    rocm_accel.enable(anywhere=True, rope="triton")
    for lengths in ((2, 4), (5, 1), (3, 3)):
        x = torch.randn(*((6,) if format == "thd" else (6, 2)), 2, 8, device=device)
        freqs = torch.randn(6, 1, 1, 8, device=device)
        bounds = formulas.bounds(lengths, device) if format == "thd" else None

        def rotate(x, fused, freqs=freqs, bounds=bounds):
            return module.apply_rotary_pos_emb(x, freqs, tensor_format=format, fused=fused, cu_seqlens=bounds)

        def second_derivative(x, fused):
            return torch.autograd.grad(rotate(x, fused).square().sum(), x, create_graph=True)

        for function in (rotate, second_derivative):
            ours = results_and_gradients(functools.partial(function, fused=True), [x])
            assert_near(ours, results_and_gradients(functools.partial(function, fused=False), [x]), 1e-5)
    assert (routes.calls("rope"), len(translations)) == ({"triton": 6}, 1)


def test_small_dense_calls_stay_with_te_unless_a_back_end_is_named(device, routes, kernel_calls, monkeypatch):
    monkeypatch.setattr(adapter, "_BREAK_EVEN", {device.type: 256})
    freqs, bounds = torch.randn(8, 1, 1, 8, device=device), formulas.bounds((2, 2), device)

    def stays(*shape, **options):
        routes.reset()
        module.apply_rotary_pos_emb(torch.randn(shape, device=device), freqs, fused=True, **options)
        return routes.backends("rope") == {"host"}

    rocm_accel.enable(anywhere=True)
    assert [stays(4, 2, 2, 8), stays(4, 2, 2, 8)] == [True, True]
    assert "too small" in routes.reasons("rope")
    assert not stays(8, 2, 2, 8)
    assert not stays(4, 2, 8, tensor_format="thd", cu_seqlens=bounds)
    rocm_accel.enable(anywhere=True, rope="triton")
    assert not stays(4, 2, 2, 8)
    assert kernel_calls["fused_rope_forward"] == 2

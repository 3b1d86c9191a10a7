"""``fused_attn_fwd`` and ``fused_attn_bwd`` themselves, as context parallelism and others call them."""

import inspect
import sys
import types
from unittest import mock

import pytest
import torch
from transformer_engine.pytorch.cpp_extensions import fused_attn

import rocm_accel
from tests.adapters.transformer_engine import formulas, stand_in
from tests.adapters.transformer_engine.layers import HEADS, Case, assert_rounding_only
from tests.support import ATTENTION, assert_near, needs_gpu

LENGTHS = (12, 5, 8)


@torch.no_grad()
def call(name, case, q, k, v, **given):
    """By keyword, with whichever of the arguments this version has."""
    format, extension = case.format, sys.modules[stand_in.EXTENSION]
    lengths = case.lengths or [[x.shape[format.index("s")]] * 3 for x in (q, k)]
    layout = given.pop("qkv_layout", f"{format}_{format}_{format}")
    bounds = [formulas.bounds(side, q.device) for side in lengths]
    arguments = {
        **{"is_training": True, "q": q, "k": k, "v": v, "fake_dtype": q.dtype},
        **{"max_seqlen_q": max(lengths[0]), "max_seqlen_kv": max(lengths[1])},
        **{"cu_seqlens_q": bounds[0], "cu_seqlens_kv": bounds[1]},
        **{"cu_seqlens_q_padded": bounds[0], "cu_seqlens_kv_padded": bounds[1]},
        **{"qkv_layout": layout, "dqkv_layout": layout, "o_format": format, "do_format": format},
        "attn_mask_type": case.mask,
        "dqkv_dtype": extension.DType.kFloat16,
        "fused_attention_backend": fused_attn.FusedAttnBackend[
            "CK" if torch.version.hip else "F16_arbitrary_seqlen"
        ],
        **given,
    }
    function = getattr(fused_attn, name)
    return function(**{k: v for k, v in arguments.items() if k in inspect.signature(function).parameters})


@pytest.fixture(autouse=True)
def _named(_host):
    rocm_accel.enable(anywhere=True, attention=ATTENTION)


@pytest.mark.parametrize("format", ["sbhd", "bshd", "thd"])
def test_output_and_statistics_are_laid_out_as_te_expects(format, device):
    case = Case(format, "padding_causal", lengths=(LENGTHS, LENGTHS))
    q, k, v = case.inputs(device)
    out, (statistics, random_state) = call("fused_attn_fwd", case, q, k, v)
    assert (out.shape, out.is_contiguous()) == (q.shape, True)
    assert statistics.shape == ((25, HEADS, 1) if format == "thd" else (3, HEADS, 12, 1))
    assert (statistics.dtype, statistics.is_contiguous()) == (torch.float32, True)
    assert (random_state.shape, random_state.dtype, random_state.device) == ((2,), torch.int64, q.device)

    # The second sequence, on its own.
    rows = {"thd": slice(12, 17), "bshd": (1, slice(5)), "sbhd": (slice(5), 1)}[format]
    one = [x[rows][None].double() for x in (q, k, v)]
    _, lse = formulas.attention(*one, qkv_format="bshd", attn_mask_type="causal", statistics=True)
    assert_near([statistics[rows][..., 0].T if format == "thd" else statistics[1, :, :5, 0]], [lse[0]], 1e-3)


def test_the_backward_takes_statistics_merged_over_a_ring(device, routes):
    whole = Case("thd", "padding", lengths=(LENGTHS, (8, 4, 6)))
    steps = [Case("thd", "padding", lengths=(LENGTHS, keys)) for keys in ((5, 4, 0), (3, 0, 6))]
    tokens = [[0, 1, 2, 3, 4, 8, 9, 10, 11], [5, 6, 7, 12, 13, 14, 15, 16, 17]]
    q, k, v = inputs = whole.inputs(device)
    parts = [
        call("fused_attn_fwd", step, q, k[keys], v[keys]) for step, keys in zip(steps, tokens, strict=True)
    ]
    merged = torch.logaddexp(*(aux[0] for _, aux in parts))
    out = sum(part * (aux[0] - merged).exp() for part, aux in parts).half()
    grad_out = torch.randn_like(out)
    gradients = [torch.zeros_like(x, dtype=torch.float32) for x in inputs]
    for step, keys, (_, aux) in zip(steps, tokens, parts, strict=True):
        given = {"o": out, "d_o": grad_out, "aux_ctx_tensors": [merged, aux[1].clone()]}
        part = call("fused_attn_bwd", step, q, k[keys], v[keys], **given)
        gradients[0] += part[0]
        gradients[1][keys], gradients[2][keys] = part[1].float(), part[2].float()

    leaves = [x.double().requires_grad_() for x in inputs]
    exact = whole.exact(*leaves).view(out.shape)
    assert_rounding_only(
        [out, *gradients], [exact.detach(), *torch.autograd.grad(exact, leaves, grad_out.double())]
    )
    assert routes.calls("attention") == {ATTENTION: 2}


@pytest.mark.parametrize(
    ("layout", "count", "axis"), [("sb3hd", 3, 2), ("sbh3d", 3, 3), ("sbhd_sbh2d", 2, 3)]
)
def test_packed_inputs_get_gradients_in_one_buffer(layout, count, axis, device):
    case = Case("sbhd", key_heads=HEADS)
    separate = case.inputs(device)
    inputs = [*separate[: 3 - count], *torch.stack(separate[3 - count :], axis).unbind(axis)]
    out, aux = call("fused_attn_fwd", case, *inputs, qkv_layout=layout)
    gradients = call("fused_attn_bwd", case, *inputs, qkv_layout=layout, o=out, d_o=out, aux_ctx_tensors=aux)[
        :3
    ]
    assert [(x.stride(), x.storage_offset()) for x in gradients] == [
        (x.stride(), x.storage_offset()) for x in inputs
    ]
    assert len({x.untyped_storage().data_ptr() for x in gradients}) == 4 - count


@pytest.mark.parametrize("is_fork", [False, True])
def test_the_generator_moves_as_under_te(is_fork, device, monkeypatch):
    """The fork's rule is in its pytorch/cpp_extensions/fused_attn.py at 039ff909: rng_elts_per_thread."""
    if bool(torch.version.hip) > is_fork:
        pytest.skip("this is the fork")
    if is_fork:
        kernels = fused_attn.FusedAttnBackend
        monkeypatch.setattr(
            fused_attn, "FusedAttnBackend", {**getattr(kernels, "__members__", kernels), "CK": 1}
        )
    generator = mock.Mock(initial_seed=lambda: 2**64 - 5, get_offset=lambda: 40)
    _, (_, random_state) = call("fused_attn_fwd", Case(), *Case().inputs(device), rng_gen=generator)
    assert random_state.tolist() == [-5, 40]
    generator.set_offset.assert_called_once_with(40 + 16)


@needs_gpu
@pytest.mark.parametrize("case", [Case(key_heads=HEADS), Case(window=(3, 0))], ids=["fused", "rescued"])
def test_later_random_numbers_are_those_of_stock_te(case, fork, device, routes):
    inputs, layer = case.inputs(device), case.layer()

    def draw_after():
        torch.manual_seed(3)
        case.results(inputs, layer)
        return torch.rand(8, device=device)

    ours = draw_after()
    rocm_accel.disable()
    assert torch.equal(ours, draw_after())
    assert routes.calls("attention") == {ATTENTION: 1}


@needs_gpu
@pytest.mark.parametrize("case", [Case(), Case("thd", "padding_causal", lengths=(LENGTHS, LENGTHS))])
def test_statistics_and_random_state_equal_those_of_the_real_kernel(case, device):
    inputs = case.inputs(device)
    torch.manual_seed(3)
    _, ours = call("fused_attn_fwd", case, *inputs)
    rocm_accel.disable()
    torch.manual_seed(3)
    _, stock = call("fused_attn_fwd", case, *inputs)
    assert_near(ours[:1], stock[:1], 1e-3)
    assert torch.equal(ours[1], stock[1])


def test_fp8_stays_with_te(device, routes, monkeypatch):
    monkeypatch.setattr(sys.modules[stand_in.EXTENSION], "fused_attn_fwd", lambda *_: ["TE's", None])
    assert call("fused_attn_fwd", Case(), *Case().inputs(device), s_quantizer=object())[0] == "TE's"
    assert "FP8" in routes.reasons("attention")


def test_every_holder_is_patched_and_restored(monkeypatch):
    rocm_accel.disable()
    original = fused_attn.fused_attn_bwd
    monkeypatch.setitem(sys.modules, "trainer", types.ModuleType("trainer"))
    sys.modules["trainer"].fused_attn_bwd = original
    holders = [m for m in list(sys.modules.values()) if m and vars(m).get("fused_attn_bwd") is original]
    assert len(holders) >= 4
    rocm_accel.enable()
    assert not any(module.fused_attn_bwd is original for module in holders)
    rocm_accel.disable()
    assert all(module.fused_attn_bwd is original for module in holders)

"""A call like an earlier one takes a shortcut, which must notice whatever has changed."""

import sys

import pytest
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import rocm_accel
from rocm_accel.adapters.transformers.attention import translation
from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.ops.attention.backends.pytorch import TorchAttention
from rocm_accel.ops.rope.backends.triton_backend import TritonRope
from rocm_accel.reporting.reasons import no_gain
from tests.adapters.transformers.models import build
from tests.support import assert_near, results_and_gradients

Q, K = torch.randn(2, 3, 3, 8), torch.randn(2, 3, 3, 8)
COS, SIN = torch.randn(2, 2, 3, 8)


@pytest.mark.parametrize(
    ("call", "backend"),
    [
        (lambda rotate: rotate(K, Q, SIN, COS), "torch"),
        (lambda rotate: rotate(Q, K, COS, SIN, unsqueeze_dim=2), "torch"),
        (lambda rotate: rotate(Q, K, sin=COS, cos=SIN), "torch"),
        (lambda rotate: rotate(Q.double(), K.double(), COS, SIN), "torch"),
        (lambda rotate: rotate(Q, K[:1], COS, SIN), "host"),
        (lambda rotate: rotate(Q, K, COS, torch.complex(COS, SIN).conj().imag), "host"),
        (lambda rotate: torch.vmap(lambda q: rotate(q, K, COS, SIN)[0])(torch.stack([Q, K])), "host"),
    ],
)
def test_another_call_of_the_same_shapes(routes, call, backend):
    stock = call(modeling_llama.apply_rotary_pos_emb)
    rocm_accel.enable(anywhere=True, rope="torch")
    for _ in range(2):
        modeling_llama.apply_rotary_pos_emb(Q, K, COS, SIN)
    assert routes.calls("rope") == {"torch": 2}
    routes.reset()
    for _ in range(2):
        assert_near(call(modeling_llama.apply_rotary_pos_emb), stock, 1e-6)
    assert routes.calls("rope") == {backend: 2}


def test_other_settings(routes):
    for options in ({}, {"anywhere": True, "rope": "torch"}, {"anywhere": True, "rope": "aiter"}, {}):
        rocm_accel.enable(**options)
        routes.reset()
        for _ in range(3):
            modeling_llama.apply_rotary_pos_emb(Q, K, COS, SIN)
        assert routes.calls("rope") == {"torch" if options.get("rope") == "torch" else "host": 3}


def test_our_kernel_is_launched_again_only_for_memory_that_is_laid_out_alike(device, routes, monkeypatch):
    def like(x, offset=0, transposed=False):
        flat = torch.randn(x.numel() + offset, device=device)[offset:]
        return flat.view(x.transpose(1, 2).shape).transpose(1, 2) if transposed else flat.view(x.shape)

    usual = [like(x) for x in (Q, K, COS, SIN)]
    calls = [usual, *([*usual[:n], like(usual[n], 1), *usual[n + 1 :]] for n in range(4))]
    calls.append([like(Q, transposed=True), *usual[1:]])
    stock = [modeling_llama.apply_rotary_pos_emb(*call) for call in calls]
    gradients = results_and_gradients(modeling_llama.apply_rotary_pos_emb, usual)
    rocm_accel.enable(anywhere=True, rope="triton")
    modeling_llama.apply_rotary_pos_emb(*map(like, usual))

    in_full, bind = [], TritonRope.bind_forward
    monkeypatch.setattr(TritonRope, "bind_forward", lambda *args: in_full.append(number) or bind(*args))
    for number, call in enumerate(calls):
        assert_near(modeling_llama.apply_rotary_pos_emb(*call), stock[number], 1e-6)
    assert in_full == [5]
    assert_near(results_and_gradients(modeling_llama.apply_rotary_pos_emb, usual), gradients, 1e-6)
    assert routes.calls("rope") == {"triton": 8}


def test_a_hook_may_hand_the_tables_back_with_other_strides(device, routes):
    def rotate(q, k):
        return modeling_llama.apply_rotary_pos_emb(q, k, cos, sin)

    inputs, (cos, sin) = [Q.to(device), K.to(device)], torch.randn(2, 3, 8, 2, device=device).unbind(-1)
    stock = results_and_gradients(rotate, inputs)
    rocm_accel.enable(anywhere=True, rope="triton")
    for pack in (Tensor.detach, Tensor.detach, Tensor.contiguous, Tensor.contiguous, Tensor.detach):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            assert_near(results_and_gradients(rotate, inputs), stock, 1e-6)
    assert routes.calls("rope") == {"triton": 5}


@pytest.fixture
def translations(monkeypatch):
    seen, run = [], translation.run
    monkeypatch.setattr(translation, "run", lambda *args: seen.append(1) or run(*args))
    return seen


def attend(x=Q, mask=None, **options):
    return ALL_ATTENTION_FUNCTIONS["sdpa"](torch.nn.Module(), x, x, x, mask, **options)[0]


def test_unmasked_attention_that_is_the_host_s_is_translated_once(routes, translations, monkeypatch):
    def why_no_gain(self, kind, baseline):
        return [no_gain("as good")] * ((kind.dtype, kind.pattern.mask) == (torch.float32, "causal"))

    monkeypatch.setattr(TorchAttention, "why_no_gain", why_no_gain)
    stock = attend()
    rocm_accel.enable(anywhere=True)
    assert all(torch.equal(attend(), stock) for _ in range(3))
    assert (routes.calls("attention"), len(translations)) == ({"host": 3}, 1)
    assert "torch: as good" in routes.reasons("attention")
    attend(is_causal=False)
    attend(Q.double())
    assert routes.calls("attention") == {"host": 3, "torch": 2}


def test_so_is_a_small_call_with_a_dense_mask(routes, translations, least_keys):
    least_keys(4)
    rocm_accel.enable(anywhere=True)
    for _ in range(3):
        attend(mask=torch.ones(3, 3, dtype=torch.bool))
    assert (routes.calls("attention"), len(translations)) == ({"host": 3}, 1)
    assert "too small" in routes.reasons("attention")


def test_a_call_that_was_only_declined_is_not_remembered(routes):
    rocm_accel.enable(anywhere=True)
    attend(unheard_of=3.0)
    attend()
    assert routes.calls("attention") == {"host": 1, "torch": 1}


def test_a_leak_between_documents_is_noticed_on_the_shortcut_too(monkeypatch):
    monkeypatch.setattr(TorchAttention, "why_no_gain", lambda *_: [no_gain("as good")])
    monkeypatch.setattr(leak_check, "warned", False)
    rocm_accel.enable(anywhere=True)
    x = torch.randn(1, 1, 4, 8)
    attend(x, position_ids=torch.tensor([[0, 1, 2, 3]]))
    with pytest.warns(RuntimeWarning, match="looks packed"):
        attend(x, position_ids=torch.tensor([[0, 1, 0, 1]]))


def test_a_transform_on_the_shortcut(monkeypatch, routes):
    monkeypatch.setattr(TorchAttention, "why_no_gain", lambda *_: [no_gain("as good")])
    monkeypatch.setattr(leak_check, "warned", False)
    gradient = torch.func.grad(lambda x: attend(x, position_ids=torch.arange(3)[None]).square().sum())
    stock = gradient(Q)
    rocm_accel.enable(anywhere=True)
    attend()
    assert torch.equal(gradient(Q), stock)
    assert routes.calls("attention") == {"host": 2}


def test_a_served_call_is_translated_once_and_notices_each_change(routes, translations, monkeypatch):
    calls = [
        lambda: attend(),
        lambda: attend(K),
        lambda: attend(scaling=0.1),
        lambda: attend(scaling=0.2),
        lambda: attend(is_causal=False),
        lambda: attend(Q.double()),
        lambda: attend(Q.transpose(1, 2)),
        lambda: attend(Q[:, :, :2]),
        torch.autocast("cpu")(lambda: attend()),
    ]
    stock = [call() for call in calls]
    rocm_accel.enable(anywhere=True)
    for call, expected in [*zip(calls, stock, strict=True)] * 2:
        torch.testing.assert_close(call(), expected)
    assert (routes.calls("attention"), len(translations)) == ({"torch": 2 * len(calls)}, len(calls) - 1)

    routes.reset()
    with sdpa_kernel(SDPBackend.MATH):
        attend()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, *_, **__: query)
    assert torch.equal(attend(), Q.transpose(1, 2))
    assert routes.calls("attention") == {"host": 2}


@pytest.mark.parametrize("mask", [None, torch.tensor([[1] * 6, [1] * 4 + [0] * 2])])
def test_a_warm_attention_call_reaches_its_kernel_in_30_python_calls(routes, mask):
    rocm_accel.enable(anywhere=True)
    model, tokens, layers = build("llama", "cpu"), torch.ones(2, 6, dtype=torch.long), []
    model(tokens, attention_mask=mask, use_cache=False)

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_name == "routed_attention":
            layers.append([])
        if event == "call" and layers:
            is_kernel = frame.f_code.co_name == "__call__" and "flash_attention" in str(
                frame.f_locals.get("self")
            )
            layers[-1].append("kernel" if is_kernel else frame.f_code.co_name)

    sys.setprofile(record)
    try:
        model(tokens, attention_mask=mask, use_cache=False)
    finally:
        sys.setprofile(None)
    assert len(layers[1][: layers[1].index("kernel") + 1]) <= 30, layers[1]
    assert routes.backends("attention") == {"torch"}

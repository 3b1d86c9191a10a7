"""AITER's real Triton kernels, installed and through the Hub's loader. Each of their silent faults is
refused or repaired. The conformance grid has those that a declared limit covers."""

import contextlib
import copy
import functools
import os
import re
import sys

import pytest
import torch
import transformers

import rocm_accel
from rocm_accel import registry
from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.aiter import installation
from rocm_accel.ops.attention.call import AttentionCall
from rocm_accel.routing import samples
from rocm_accel.routing.op import Baseline
from rocm_accel.system import devices
from tests import formulas
from tests.adapters.transformers.models import IS_V5, batch, build, logits_and_gradients
from tests.doubles import current_gpu
from tests.ops.attention.cases import CAUSAL, Case
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients

FP16 = 2 * torch.finfo(torch.float16).eps


@pytest.fixture(params=["aiter-triton", "hub"])
def backend(request):
    request.getfixturevalue(request.param.replace("-", "_"))
    rocm_accel.enable(anywhere=True, rope=f"{request.param},torch", attention=request.param)
    return request.param


def served_by(case, routes, device):
    routes.reset()
    ours, _, exact = case.run(device, torch.float16)
    assert_near(ours, exact, FP16)
    return routes.backends("attention")


def test_tables_with_different_strides_and_a_gradient_without_any(backend, device, routes):
    x = torch.randn(2, 5, 2, 32, device=device, dtype=torch.float16)[..., ::2].requires_grad_()
    cos, sin = torch.randn(16, 5, device=device).half().T, torch.randn(10, 16, device=device).half()[::2]
    outs = rocm_accel.rope(x, cos=cos, sin=sin), formulas.rotate(x.double(), cos[:, None], sin[:, None])
    ours, exact = ([out.detach(), *torch.autograd.grad(out.sum(), x)] for out in outs)
    # One rounding, where arithmetic in the tables' own fp16 would have three.
    assert torch.equal(ours[0], exact[0].half())
    assert_near(ours, exact, FP16)
    assert routes.calls("rope") == {backend: 1}


@pytest.mark.parametrize("bounds", [[0, 2, 3], [0, 1, 6]])
def test_stray_tokens_and_a_short_table(backend, device, routes, bounds):
    x, angles = torch.randn(6, 1, 8, device=device), torch.randn(4, 8, device=device)
    rocm_accel.rope(x, angles=angles, layout="thd", cu_seqlens=torch.tensor(bounds, device=device))
    assert routes.calls("rope") == {"torch": 1}


@pytest.mark.parametrize("reduce", [lambda out: out.sum(), lambda out: out.transpose(1, 2).contiguous()])
def test_an_output_gradient_with_other_strides(backend, device, routes, reduce):
    case = Case(9, 9, (2, 1), options=CAUSAL)
    inputs = case.inputs(device, torch.float16)
    ours = results_and_gradients(lambda *xs: reduce(case.ours(*xs).float()), inputs)
    assert_near(
        ours[1:],
        results_and_gradients(lambda *xs: reduce(case.formula(*xs)), inputs, torch.float64)[1:],
        FP16,
    )
    assert routes.backends("attention") == {backend}


@pytest.mark.parametrize("dims", [(80, 80), (96, 64), (40, 64)])
def test_head_sizes_that_its_backward_rejects(backend, device, routes, dims):
    assert served_by(Case(5, 5, (1, 1), dims, options=CAUSAL), routes, device) == {backend}


def test_windows_only_where_the_backward_has_them(backend, device, routes):
    if backend == "hub" and "HUB_KERNELS_FOLDER" in os.environ:
        pytest.skip("the Hub's own sources state no version")
    has_windows = installation.find().version.release >= (0, 1, 12)
    # Only loading it shows what a build from the Hub lacks.
    warns = backend == "hub" and not has_windows
    with pytest.warns(RuntimeWarning, match="takes no sliding_window") if warns else contextlib.nullcontext():
        served = served_by(Case(9, 12, (2, 1), sinks=True, options={"window": (3, 0)}), routes, device)
    assert served == {backend if has_windows else "host"}
    assert ("upgrade AITER to 0.1.12" in routes.reasons("attention")) == (not has_windows and not warns)
    assert served_by(Case(9, 9, (2, 1), options={"window": (0, 0)}), routes, device) == {"host"}


def test_packed_keys_that_no_query_sees_get_zero_gradients(backend, device, routes):
    case = Case((0, 2, 2, 5), (0, 6, 9, 13), (2, 1), sinks=True, options={**CAUSAL, "align": "top_left"})
    assert served_by(case, routes, device) == {backend}


def test_an_architecture_without_a_config(aiter_triton, amd_gpu, routes, monkeypatch, device):
    monkeypatch.setattr(devices, "architecture", lambda device: "gfx90a")
    rocm_accel.enable(hosts=[], attention="aiter-triton")
    assert served_by(Case(), routes, device) == {"host"}
    assert "it has no config for gfx90a, only for gfx" in routes.reasons("attention")


@pytest.mark.parametrize(
    ("op", "case"),
    [("rope", "transformers"), ("attention", "causal"), ("norm", "gpt-oss"), ("experts", None)],
)
def test_each_launch_is_on_its_tensors_gpu(aiter_triton_rows, device, monkeypatch, op, case):
    from triton.runtime import KernelInterface

    launcher, chosen = KernelInterface.__getitem__, []

    def watched(kernel, grid):
        if sys._getframe(1).f_globals["__name__"].startswith("aiter."):
            chosen.append(current_gpu.is_chosen())
        return launcher(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", watched)
    cases, backend = registry.cases(op).CASES, registry.backend(op, "aiter-triton")
    # With two tokens, a head's gradient comes from one rounded number, whose error can look like a bias.
    inputs = samples.Inputs(device, torch.float16, seed=0)
    sample = cases[case or next(iter(cases))].shrunk().sample(inputs, 8)
    backend.prepare(sample.calls[0].kind())
    with current_gpu.watch():
        samples.check(sample, backend, samples.exact_results(sample))
    assert set(chosen) == {True}


def test_no_input_is_copied(aiter_triton, device, monkeypatch):
    seen = set()

    def record(function):
        def recording(**arguments):
            seen.update(x.data_ptr() for x in arguments.values() if isinstance(x, torch.Tensor))
            return function(**arguments)

        return recording

    for op in ("rope", "attention"):
        bind = sys.modules["rocm_accel.libraries.binding"].bind
        monkeypatch.setattr(
            f"rocm_accel.ops.{op}.backends.aiter_triton.bind",
            lambda *a, bind=bind, **k: record(bind(*a, **k)),
        )
    rocm_accel.enable(hosts=[], rope="aiter-triton", attention="aiter-triton", strict=True)
    q, k, v = (x.requires_grad_() for x in torch.randn(2, 5, 3, 2, 16, device=device).half().unbind(2))
    angles, grad = torch.randn(2, 5, 16, device=device), torch.randn_like(q)
    rotated = rocm_accel.rope(q, k, angles=angles)
    out = rocm_accel.attention(*rotated, v, causal=True)
    out.backward(grad)
    assert seen >= {x.data_ptr() for x in (q, k, v, angles, *rotated, out, grad)}


def test_it_is_never_chosen_off_rocm_unless_named(aiter_triton, routes):
    x = torch.randn(1, 2, 1, 16)
    rocm_accel.attention(x, x, rocm_accel.rope(x, angles=torch.randn(2, 16)))
    assert not {"aiter-triton", "hub"} & (routes.backends("rope") | routes.backends("attention"))


def small_gpt_oss(device):
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return build("gpt_oss", device, torch.float16, initializer_range=0.05, **one_layer)


def test_a_model_matches_stock(backend, device, routes):
    def run():
        return logits_and_gradients(small_gpt_oss(device), batch("left", device))

    ours = run()
    assert routes.calls("rope") == routes.calls("attention") == {backend: 1}
    rocm_accel.disable()
    assert_near(ours, run(), 8 * FP16)


@needs_gpu
def test_a_model_trains_in_bf16_like_stock(aiter_triton, device, routes):
    """Step by step on the same weights: two separate runs in bf16 drift apart on any kernels."""
    tokens = (torch.arange(1024, device=device) * torch.arange(1, 5, device=device)[:, None]) % 64
    mask = torch.arange(1024, device=device) >= torch.tensor([0, 100, 300, 700], device=device)[:, None]

    model = build("llama", device, torch.bfloat16, hidden_size=512, initializer_range=0.02)
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=3e-4), []

    def loss_and_gradient(model):
        model.zero_grad()
        # A row's first token is predicted from padding, which sees no key.
        labels = tokens.masked_fill(~(mask & mask.roll(1, 1)), -100)
        loss = model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        return loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters()])

    for _ in range(30):
        rocm_accel.disable()
        exact, stock = loss_and_gradient(copy.deepcopy(model).float()), loss_and_gradient(model)
        rocm_accel.enable(anywhere=True, rope="aiter-triton", attention="aiter-triton", strict=True)
        ours = loss_and_gradient(model)
        assert_near(ours[:1], stock[:1], torch.finfo(torch.bfloat16).eps)
        assert_as_accurate(ours[1:], stock[1:], exact[1:])
        optimizer.step()
        curve.append(ours[0])
    assert curve[-1] < curve[0] / 2
    assert routes.calls("rope") == routes.calls("attention") == {"aiter-triton": 60}


def test_fp32_heads_too_wide_for_shared_memory(aiter_triton, amd_gpu, monkeypatch, device):
    def reasons(dtype, width):
        x = torch.empty(1, 8, 2, width, dtype=dtype, device=device)
        backend = registry.backend("attention", "aiter-triton")
        return [
            reason.text for reason in backend.refusals(AttentionCall(x, x, x, 1.0).kind(), Baseline.UNFUSED)
        ]

    assert reasons(torch.float32, 192) == ["fp32 heads of 192 exceed this GPU's shared memory"]
    assert reasons(torch.float32, 128) == reasons(torch.float16, 256) == []
    monkeypatch.setattr(devices, "architecture", lambda device: "gfx950")
    assert reasons(torch.float32, 256) == []


@pytest.mark.parametrize(("triton", "dims"), [((3, 5), (256, 256)), ((3, 6), (192, 128))])
def test_unequal_heads_are_padded_for_a_triton_that_cannot_compile_them(
    aiter_triton, monkeypatch, triton, dims
):
    monkeypatch.setattr(triton_runtime, "release", lambda: triton)
    assert registry.backend("attention", "hub")._head_dims(192, 128) == dims


@pytest.mark.parametrize(("cached", "asked"), [(3, [3]), (2, [3, 2])])
def test_either_version_of_the_hub_s_rope(hub, device, routes, monkeypatch, cached, asked):
    versions, get_kernel = [], hub.get_kernel

    def offline(repository, version):
        versions.append(version)
        if version != cached:
            raise OSError("not in the cache")
        return get_kernel(repository, version=version)

    monkeypatch.setattr(hub, "get_kernel", offline)
    rocm_accel.enable(hosts=[], rope="hub")
    rocm_accel.rope(torch.ones(1, 2, 1, 8, device=device), angles=torch.ones(2, 8, device=device))
    assert (routes.calls("rope"), versions) == ({"hub": 1}, asked)


def test_the_hub_out_of_reach(hub, device, routes, monkeypatch):
    monkeypatch.delenv("LOCAL_KERNELS")
    rocm_accel.enable(hosts=[], attention="hub")
    with pytest.warns(
        RuntimeWarning, match="cannot get version 1 of kernels-community/aiter-flash-attn .*LOCAL_KERNELS"
    ):
        assert served_by(Case(), routes, device) == {"host"}


@pytest.mark.skipif(not IS_V5, reason="4.57 sends nothing to these kernels")
def test_a_model_s_own_requests_take_the_guarded_route(hub, device, routes, monkeypatch, tmp_path):
    model = small_gpt_oss(device)
    stock = logits_and_gradients(model, batch("left", device))
    model.save_pretrained(tmp_path / "model")
    # The real loader would download a kernel for each layer that it is shown.
    (loader,) = (m for name, m in sys.modules.items() if re.fullmatch(r"kernels\..*layer\.kernelize", name))
    shown = []
    monkeypatch.setattr(loader, "kernelize_layer", lambda layer, **_: shown.append(layer.kernel_layer_name))
    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "model", use_kernels=True
    )
    load()
    assert "rotary_pos_emb" in shown
    shown.clear()
    rocm_accel.enable(anywhere=True, rope="hub", attention="hub", strict=True)
    with pytest.MonkeyPatch.context() as on_rocm:
        on_rocm.setattr(torch.version, "hip", "7.0")
        model = load(attn_implementation="flash_attention_3")
    assert "rotary_pos_emb" not in shown
    assert_near(logits_and_gradients(model.to(device), batch("left", device)), stock, 8 * FP16)
    assert routes.calls("rope") == routes.calls("attention") == {"hub": 1}

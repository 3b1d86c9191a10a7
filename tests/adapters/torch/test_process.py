"""The host touches every model in the process, so torch's tools have to work as they do without it."""

import importlib.util
import io
from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rocm_accel
from rocm_accel.running.overrides import foreign_kernel
from tests.adapters.torch.calls import ATTENTION, compare, inputs, on_math, rows_of_torch, sdpa
from tests.adapters.transformers.models import batch, build, logits_and_gradients
from tests.support import Scaling, assert_near, results_and_gradients, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript)")
either_patch = pytest.mark.parametrize("named", [None, ATTENTION])
OPS = ("aten::scaled_dot_product_attention", "aten::_scaled_dot_product_attention_math")


class Attention(torch.nn.Module):
    def forward(self, query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def tensors(device):
    return inputs(device, (1, 2, 2, 24, 16), dtype=torch.float32)


def before_and_after(function, named):
    stock = function()
    rocm_accel.enable(anywhere=True, strict=True, attention=named)
    return stock, function()


@either_patch
def test_disable_leaves_the_dispatcher_as_it_was(tensors, routes, named):
    tables = list(map(torch._C._dispatch_dump_table, OPS))
    rocm_accel.enable(anywhere=True, attention=named)
    assert torch.nn.functional.scaled_dot_product_attention is sdpa
    assert list(map(torch._C._dispatch_dump_table, OPS)) != tables
    assert foreign_kernel() is None
    assert rocm_accel.report().to_dict()["hosts"]["torch"]["state"] == "patched"
    rocm_accel.disable()
    assert list(map(torch._C._dispatch_dump_table, OPS)) == tables
    sdpa(*tensors)
    assert routes.calls("attention") == {}


@pytest.mark.parametrize("settings", [{"attention": "host"}, {"hosts": "transformers"}])
def test_it_can_be_left_out(tensors, routes, settings):
    compare(sdpa, tensors, **settings)
    assert routes.calls("attention") == {}


def test_enable_before_torch_imports_no_compiler():
    result = run_python("""
        import sys, rocm_accel
        rocm_accel.enable(anywhere=True)
        import torch
        print("torch._dynamo" in sys.modules, "triton" in sys.modules)
        with torch.inference_mode():
            torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 4, 8))
        print([(row["host"], row["backend"]) for row in rocm_accel.report().to_dict()["routes"]])
    """)
    assert result.stdout.splitlines() == ["False False", "[('torch', 'torch')]"]


@either_patch
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Tagged), lambda x: TwoTensor(x, x * 2)])
def test_a_subclass_gets_torch_s_code(tensors, routes, wrap, mode, named):
    with mode():
        stock, ours = before_and_after(lambda: sdpa(*[wrap(x.clone()) for x in tensors]), named)
    assert type(ours) is type(stock)
    assert_near([getattr(ours, "b", ours)], [getattr(stock, "b", stock)], 1e-5)
    # In inference mode a wrapper is handed SDPA whole, and calls it on its plain tensors.
    is_unwrapped = mode is torch.inference_mode and type(ours) is TwoTensor
    assert routes.calls("attention") == ({ATTENTION: 2} if is_unwrapped else {"host": 1})


@either_patch
@pytest.mark.parametrize(
    "transform",
    [
        lambda q, k, v: torch.func.vmap(sdpa)(q[None], k[None], v[None]),
        lambda q, k, v: torch.func.grad(lambda q: sdpa(q, k, v).square().sum())(q),
        lambda q, k, v: torch.func.jvp(sdpa, (q, k, v), (v, q, k))[1],
    ],
)
def test_torch_func_gets_torch_s_code(tensors, routes, transform, named):
    assert torch.equal(*before_and_after(lambda: transform(*tensors), named))
    assert routes.backends("attention") <= {"host"}


@either_patch
def test_a_dispatch_mode_sees_torch_s_ops(tensors, routes, named):
    with Scaling(torch.ops.aten.bmm):
        assert torch.equal(*before_and_after(lambda: sdpa(*tensors), named))
    assert "Scaling is active" in routes.reasons("attention")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_another_library_s_kernel_still_runs(tensors, device, mode):
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    with torch.library._scoped_library("aten", "IMPL") as library, mode():
        library.impl("scaled_dot_product_attention", lambda q, k, v: v + 1, device.type.upper())
        assert torch.equal(sdpa(*tensors), tensors[2] + 1)


@either_patch
@pytest.mark.parametrize("convert", [lambda module, _: torch.jit.script(module), torch.jit.trace])
def test_torchscript_records_sdpa(tensors, routes, convert, named):
    def saved_and_loaded():
        torch.jit.save(convert(Attention(), tuple(tensors)), file := io.BytesIO())
        return torch.jit.load(io.BytesIO(file.getvalue()))

    stock, ours = before_and_after(saved_and_loaded, named)
    assert [n.kind() for n in ours.graph.nodes()] == [n.kind() for n in stock.graph.nodes()]
    routes.reset()
    compare(ours, tensors, attention=named)
    assert routes.calls("attention") == {ATTENTION: 1}


@either_patch
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "trace",
    [
        lambda x: torch.export.export(Attention(), x, strict=False),
        lambda x: torch.export.export(Attention(), x, strict=True),
        lambda x: torch.export.export(Attention(), x).run_decompositions(),
        lambda x: torch.export.export(Attention(), x).run_decompositions({}),
        lambda x: make_fx(torch.func.functionalize(Attention()))(*x),
    ],
)
def test_export_gives_the_same_graph(tensors, routes, trace, mode, named):
    with mode():
        stock, ours = before_and_after(lambda: [n.target for n in trace(tuple(tensors)).graph.nodes], named)
    assert ours == stock
    assert routes.backends("attention") <= {"host"}


@either_patch
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_compiler_gets_the_same_graph(tensors, routes, recorder, mode, named):
    def compiled():
        torch.compiler.reset()
        with mode():
            module = torch.compile(Attention(), backend=recorder.backend, fullgraph=True, dynamic=True)
            return module(*[x.clone().requires_grad_() for x in tensors])

    assert torch.equal(*before_and_after(compiled, named))
    stock, ours = recorder.forward
    assert ours.code == stock.code
    assert routes.backends("attention") <= {"host"}


@either_patch
def test_the_compiler_does_not_trace_our_code_in_a_frame_that_it_skips(tensors, routes, recorder, named):
    skipped = torch.compiler.disable(lambda *qkv: sdpa(*qkv), recursive=False)
    compare(torch.compile(lambda *qkv: skipped(*qkv), backend=recorder.backend), tensors, attention=named)
    assert (routes.calls("attention"), recorder.forward) == ({ATTENTION: 1}, [])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(tensors, routes, is_reentrant):
    expected = results_and_gradients(on_math, tensors)
    rocm_accel.enable(anywhere=True)
    leaves = [x.clone().requires_grad_() for x in tensors]
    grad = (torch.randn(tensors[0].shape, generator=torch.Generator().manual_seed(1)) * 16).round() / 16
    checkpoint(on_math, *leaves, use_reentrant=is_reentrant).backward(grad.to(tensors[0]))
    assert_near([x.grad for x in leaves], expected[1:], 1e-5)
    assert routes.backends("attention") == {ATTENTION}


@pytest.mark.parametrize("backend", ["triton", ATTENTION])
@pytest.mark.parametrize(
    "context", [lambda: sdpa_kernel(SDPBackend.MATH), torch.autograd.forward_ad.dual_level]
)
@pytest.mark.parametrize("is_around_forward", [False, True])
def test_a_context_around_one_pass_of_a_checkpoint(tensors, routes, is_around_forward, context, backend):
    def gradient():
        query, contexts = tensors[0].clone().requires_grad_(), [nullcontext(), context()]
        with contexts[is_around_forward]:
            out = checkpoint(sdpa, query, *tensors[1:], use_reentrant=False)
        with contexts[not is_around_forward]:
            return torch.autograd.grad(out, query, tensors[1])

    stock, tensors[:] = gradient(), [x.half() for x in tensors]
    rocm_accel.enable(anywhere=True, attention=backend)
    assert_near(gradient(), stock, 4e-3)
    assert routes.calls("attention") == {"host" if is_around_forward else backend: 2}


@either_patch
def test_a_function_mode_sees_sdpa_and_its_checkpoint_is_routed(tensors, routes, named):
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def gradient():
        query = tensors[0].clone().requires_grad_()
        with Watch():
            return torch.autograd.grad(
                checkpoint(sdpa, query, *tensors[1:], use_reentrant=False), query, query
            )

    stock, ours = before_and_after(gradient, named)
    assert_near(ours, stock, 1e-5)
    assert (routes.calls("attention"), seen.count(sdpa)) == ({ATTENTION: 2}, 2)


def test_the_count_of_flops_stays(tensors):
    def count():
        with FlopCounterMode(display=False) as counter:
            sdpa(*tensors)
        return counter.get_total_flops()

    assert before_and_after(count, None) == (4 * 4 * 24 * 24 * 16,) * 2


@either_patch
def test_a_call_that_transformers_routes_is_not_seen_again(routes, least_keys, named):
    least_keys(0)
    model, before = build("llama"), rows_of_torch()
    stock, ours = before_and_after(lambda: logits_and_gradients(model, batch("left")), named and "torch")
    assert_near(ours, stock, 1e-4)
    assert (routes.calls("attention"), rows_of_torch()) == ({"torch": 2}, before)


@pytest.mark.parametrize("named", [None, "torch"])
def test_a_call_that_transformers_leaves_keeps_torch_s_kernel(routes, named):
    model, inputs = build("llama"), batch("plain")
    length = inputs["input_ids"].shape[1]
    # A mask that takes a gradient sends the CPU to the math kernel.
    inputs["attention_mask"] = torch.randn(1, 1, length, length, requires_grad=True)
    stock = model(**inputs).logits
    rocm_accel.enable(["transformers", "torch"], anywhere=True, attention=named)
    assert_near([model(**inputs).logits.detach()], [stock.detach()], 1e-5)
    assert routes.calls("attention") == {"host": 2}


def test_a_named_back_end_reaches_multihead_attention(device, routes):
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True, device=device)
    padding = torch.arange(24, device=device) >= torch.tensor([[24], [13]], device=device)

    def attend(x):
        return layer.to(x.dtype)(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    layer.half()
    compare(attend, [torch.randn(2, 24, 32, device=device).half()], attention="triton")
    assert routes.calls("attention") == {"triton": 1}


def flux(diffusers):
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8), **sizes
    )
    ids = {
        "img_ids": torch.rand(24, 3) * 8,
        "txt_ids": torch.zeros(7, 3),
        "timestep": torch.tensor([0.5, 0.25]),
    }
    return model, torch.randn(2, 24, 4), {"pooled_projections": torch.randn(2, 32), **ids}


def wan(diffusers):
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 24,
        "ffn_dim": 32,
        "freq_dim": 32,
        "num_layers": 1,
    }
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=32, **sizes)
    return model, torch.randn(2, 4, 2, 8, 6), {"timestep": torch.tensor([500.0, 250.0])}


@pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs diffusers")
@pytest.mark.parametrize("make", [flux, wan])
def test_a_model_of_diffusers(device, routes, make):
    model, latents, others = make(importlib.import_module("diffusers"))
    model.to(device).half()

    def denoise(latents, text):
        given = {name: x.to(latents) for name, x in others.items()}
        return model.to(latents.dtype)(latents, encoder_hidden_states=text, **given).sample

    # With heads this small, stock's gradients are NaN on cuDNN's kernel.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        compare(denoise, [x.to(device).half() for x in (latents, torch.randn(2, 7, 32))], attention="triton")
    assert routes.calls("attention") == {"triton": 2}

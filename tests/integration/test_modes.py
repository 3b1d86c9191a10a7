"""The modes that training loops and servers put around a model."""

import functools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import rocm_accel
from tests import formulas
from tests.adapters.transformers.models import batch, build, logits_and_gradients
from tests.ops.attention.cases import CASES, CAUSAL, Case
from tests.support import ATTENTION, assert_near, results_and_gradients

FP32 = 1e-4
#: Its tokens are gathered, so its plan holds tensors.
GATHERED = CASES["packed-unequal-causal"]


@pytest.fixture
def dropout_kernel(request, device):
    """The name of a back end that takes dropout. torch's CPU kernel does not, so a double stands in."""
    if device.type == "cuda":
        return ATTENTION
    request.getfixturevalue("rocm")("2.13")
    return "aotriton"


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("form", ["plain", "right", "packed"])
def test_checkpointing_with_dropout(device, routes, dropout_kernel, unvetted, form, reentrant):
    """The checkpointed model runs first, so that vetting happens inside a checkpoint."""

    def run(checkpointed):
        model = build("llama", device, attention_dropout=0.3).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return [*logits_and_gradients(model, batch(form, device)), torch.rand(4, device=device)]

    with_host = reentrant and form != "plain"
    rocm_accel.enable(anywhere=True, rope="torch", attention=dropout_kernel)
    checkpointed = run(True)
    assert routes.calls("attention") == {"host" if with_host else dropout_kernel: 4}
    assert routes.calls("rope") == {"torch": 4}
    if with_host:
        rocm_accel.disable()
    assert_near(checkpointed, run(False), FP32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_ops_in_a_checkpoint_under_autocast(device, routes, dropout_kernel, unvetted, reentrant):
    angles, bounds = torch.randn(9, 16, device=device), torch.tensor([0, 4, 13])

    def block(x, weight):
        q, k, v = (x @ weight).unflatten(-1, (3, 2, 16)).unbind(1)
        q, k = rocm_accel.rope(q, k, angles=angles, layout="thd", cu_seqlens=bounds)
        return rocm_accel.attention(q, k, v, causal=True, dropout=0.3, cu_seqlens_q=bounds)

    def run(function):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((13, 8), (8, 96))]
        with torch.autocast(device.type, torch.float16):
            out = function(*leaves)
        out.backward(torch.randn_like(out))
        return [out, *(leaf.grad for leaf in leaves)]

    rocm_accel.enable(hosts=[], rope="triton", attention=dropout_kernel)
    checkpointed = run(functools.partial(checkpoint, block, use_reentrant=reentrant))
    assert all(map(torch.equal, checkpointed, run(block)))
    assert (routes.calls("rope"), routes.calls("attention")) == ({"triton": 3}, {dropout_kernel: 3})


def test_a_selective_checkpoint_may_keep_the_kernel_s_results(device, routes, dropout_kernel):
    case, aten = Case(9, 9, sinks=True, options=CAUSAL), torch.ops.aten
    inputs = case.inputs(device, torch.float16)
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [aten._scaled_dot_product_flash_attention.default]
    )
    checkpointed = functools.partial(checkpoint, case.ours, use_reentrant=False, context_fn=contexts)
    exact = results_and_gradients(case.formula, inputs, torch.float64)
    assert_near(results_and_gradients(checkpointed, inputs), exact, 2**-9)
    assert routes.calls("attention") == {dropout_kernel: 2}


@pytest.mark.parametrize("backend", [ATTENTION, "host"])
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_costs_no_precision(device, routes, backend, autocast):
    """A kernel keeps its scores in fp32, and so must the plain PyTorch that stands in for one."""
    case = CASES["bias-by-key"]
    inputs = case.inputs(device, autocast)
    rocm_accel.enable(hosts=[], attention=backend)
    ours = results_and_gradients(torch.autocast(device.type, autocast)(case.ours), inputs)
    assert all(map(torch.equal, ours, results_and_gradients(case.ours, inputs)))
    assert routes.calls("attention") == {backend: 2}


def second_derivatives(function):
    return lambda *xs: torch.autograd.grad(function(*xs).square().sum(), xs, create_graph=True)


def test_a_plan_made_in_inference_mode_does_not_reach_training(device, routes):
    case = GATHERED._replace(queries=(0, 2, 9, 12, 12, 18))
    inputs = case.inputs(device, torch.float32)
    with torch.inference_mode():
        case.ours(*inputs)
    exact = results_and_gradients(second_derivatives(case.formula), inputs, torch.float64)
    assert_near(results_and_gradients(second_derivatives(case.ours), inputs), exact, FP32)
    assert routes.calls("attention") == {ATTENTION: 2}


@pytest.mark.parametrize("form", ["left", "packed"])
def test_a_gradient_penalty_through_a_model(device, routes, enable, form):
    def run(model):
        weights = [p for name, p in model.named_parameters() if "self_attn" in name]
        inputs = batch(form, device)
        logits = model(**inputs, use_cache=False).logits
        # Eager attention spreads a query that sees no key over all of them.
        real = inputs.get("attention_mask", inputs["input_ids"]).bool()
        gradients = torch.autograd.grad(logits[real].square().mean(), weights, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), weights)

    stock = run(build("llama", device, attn_implementation="eager"))
    enable()
    assert_near(run(build("llama", device)), stock, FP32)
    assert (routes.calls("rope"), routes.calls("attention")) == ({"triton": 2}, {ATTENTION: 2})


@pytest.mark.parametrize("bounds", [None, (0, 3, 20)])
def test_a_second_derivative_with_dropout(device, routes, dropout_kernel, bounds):
    """More queries than channels, so that the dropped weights are found in several rounds."""
    q, k, v = (torch.randn(1, 20, heads, 8, device=device).half() / 2 for heads in (4, 2, 2))
    documents = torch.arange(20, device=device) >= (bounds[1] if bounds else 0)

    def ours(q, k, v):
        torch.manual_seed(3)
        if bounds is None:
            return rocm_accel.attention(q, k, v, causal=True, dropout=0.25)
        options = {"causal": True, "dropout": 0.25, "cu_seqlens_q": torch.tensor(bounds)}
        return rocm_accel.attention(q[0], k[0], v[0], **options)[None]

    # With parts of the identity as values, the outputs are the matrix of weights.
    identity = torch.eye(20, 24, device=device).half()[None, :, None].repeat(1, 1, 2, 1)
    kept = torch.cat([ours(q, k, part.contiguous()) for part in identity.split(8, -1)], -1)[..., :20] != 0

    def formula(q, k, v):
        apart = torch.where(documents[:, None] == documents, 0.0, -torch.inf).to(q).expand(1, 4, -1, -1)
        weights = formulas.attend(q, k, identity[..., :20].to(q), causal=True, bias=apart) * kept / 0.75
        return torch.einsum("bqhk,bkhd->bqhd", weights, v.repeat_interleave(2, 2))

    exact = results_and_gradients(second_derivatives(formula), (q, k, v), torch.float64)
    assert_near(results_and_gradients(second_derivatives(ours), (q, k, v)), exact, 2**-8)
    assert routes.calls("attention") == {dropout_kernel: 4}


@pytest.mark.parametrize(
    ("model_type", "form"), [("llama", "right"), ("gpt_oss", "left"), ("mistral", "packed")]
)
def test_deterministic_mode(device, routes, enable, deterministic, monkeypatch, model_type, form):
    """This mode also fills new tensors with NaN, which shows any element that we leave unwritten."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    stock = logits_and_gradients(build(model_type, device), batch(form, device))
    enable()
    first, second = (logits_and_gradients(build(model_type, device), batch(form, device)) for _ in range(2))
    assert_near(first, stock, FP32)
    assert all(map(torch.equal, first, second))
    assert (routes.calls("rope"), routes.calls("attention")) == ({"triton": 4}, {ATTENTION: 4})


@pytest.fixture
def together():
    """Runs jobs on a thread each, which start at once and take turns often."""

    def run(jobs):
        start = threading.Barrier(len(jobs))
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(lambda job: (start.wait(), job())[1], jobs))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)


def test_threads_that_meet_in_their_first_calls(device, routes, enable, unvetted, together):
    forms = ["plain", "left", "right", "packed"]
    jobs = [functools.partial(logits_and_gradients, build("llama", device), batch(f, device)) for f in forms]
    stock = [job() for job in jobs]
    # Triton's interpreter keeps its state in globals.
    rope = "triton" if device.type == "cuda" else "torch"
    enable(rope=rope)
    for ours, expected in zip(together(jobs), stock, strict=True):
        assert_near(ours, expected, FP32)
    assert (routes.calls("rope"), routes.calls("attention")) == ({rope: 8}, {ATTENTION: 8})


def test_threads_leave_sdpa_s_switches_as_they_were(rocm, routes, together, monkeypatch):
    """Asking torch about a kernel turns switches that the whole process shares."""

    def slow_selector(params):
        time.sleep(0.01)
        return True

    def attend(delay, x):
        time.sleep(delay)
        return rocm_accel.attention(x, x, x)

    rocm("2.13")
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", slow_selector)
    tensors = [torch.randn(1, 3, 1, channels).half() for channels in (8, 16, 24)]
    assert torch.backends.cuda.cudnn_sdp_enabled()
    outs = together([functools.partial(attend, 0.003 * n, x) for n, x in enumerate(tensors)])
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert_near(outs, [formulas.attend(*[x.double()] * 3) for x in tensors], 2**-9)
    assert routes.calls("attention") == {"aotriton": 3}


def test_a_model_made_on_the_meta_device_and_filled_later(device, routes, enable):
    real, inputs = build("llama", device), batch("left", device)
    stock = logits_and_gradients(real, inputs)
    enable(strict=True)
    with torch.device("meta"):
        model = build("llama", "meta")
    assert model(inputs["input_ids"].to("meta")).logits.shape == stock[0].shape
    assert routes.reasons("rope") == routes.reasons("attention") == "meta tensors are never routed"

    routes.reset()
    model.to_empty(device=device).load_state_dict(real.state_dict())
    model.model.rotary_emb = real.model.rotary_emb
    assert_near(logits_and_gradients(model, inputs), stock, FP32)
    assert (routes.calls("rope"), routes.calls("attention")) == ({"triton": 2}, {ATTENTION: 2})


def test_the_ops_on_the_meta_device(routes):
    bounds, angles = torch.tensor([0, 2, 5]), torch.empty(5, 8, device="meta")

    def both(x, v):
        x = rocm_accel.rope(x, angles=angles, layout="thd", cu_seqlens=bounds.to("meta"))
        return rocm_accel.attention(x, x, v, causal=True, cu_seqlens_q=bounds)

    x, v = (torch.empty(5, 2, channels, device="meta") for channels in (8, 4))
    results = results_and_gradients(both, (x, v))
    assert [(y.shape, y.device) for y in results] == [(y.shape, y.device) for y in (v, x, v)]
    assert routes.calls("rope") == routes.calls("attention") == {"host": 1}

"""A policy that is written for stock's ops keeps our attention too, and never mistakes one op for another."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers import modeling_flash_attention_utils as flash_utils

import rocm_accel
from rocm_accel.ops.attention import launches
from tests.adapters.transformers.models import batch, build
from tests.support import ATTENTION, assert_near, needs_gpu, results_and_gradients

trl_models = pytest.importorskip("trl.models")
aten = torch.ops.aten
FORMS = ["plain", "right", "packed"]


@pytest.fixture
def kernel_runs(monkeypatch):
    """One entry for each time that a back end's forward kernels run. It returns the list."""
    runs, bind = [], launches.bind_forward

    def bind_counted(*arguments):
        forward = bind(*arguments)
        return lambda *tensors: runs.append(None) or forward(*tensors)

    monkeypatch.setattr(launches, "bind_forward", bind_counted)
    for name in ("_loaded_implementation", "_flash_fn", "_flash_varlen_fn"):
        monkeypatch.setattr(flash_utils, name, None, raising=False)
    return runs


def with_trl(model):
    trl_models.enable_selective_activation_checkpointing(model)
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model.train()


def step(model, batches, between=lambda: None):
    """All forward passes come before the backward, as in preference training."""
    logits = torch.cat([model(**inputs, use_cache=False).logits for inputs in batches])
    if logits.is_cuda and "attention_mask" in batches[0]:
        # A padded query may see no key in its window, and a GPU's kernels differ in what they make of that.
        logits = logits * torch.cat([inputs["attention_mask"] for inputs in batches])[..., None]
    between()
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits))
    return [logits.detach(), *(p.grad for p in model.parameters())]


def assert_trl_keeps_attention(routes, kernel_runs, backend, device, model_type, form):
    make, batches = functools.partial(build, model_type, device, torch.float16), [batch(form, device)]
    stock = step(make(), batches)
    rocm_accel.enable(anywhere=True, attention=backend, rope="host", norm="host", glu="host", experts="host")
    assert_near(step(with_trl(make()), batches, kernel_runs.clear), stock, 3e-2)
    assert routes.calls("attention") == {backend: 4}
    assert not kernel_runs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("release", ["2.8", "2.13"])
def test_trl_keeps_attention_on_the_rocm_double(rocm, routes, kernel_runs, release, form):
    rocm(release)
    assert_trl_keeps_attention(routes, kernel_runs, "aotriton", "cpu", "mistral", form)


@needs_gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_trl_keeps_attention_on_a_gpu(device, routes, kernel_runs, model_type, form):
    assert_trl_keeps_attention(routes, kernel_runs, ATTENTION, device, model_type, form)


@pytest.mark.parametrize("implementation", ["sdpa", "flash_attention_2"])
def test_two_forward_passes_before_the_backward(routes, kernel_runs, implementation):
    batches = [batch("packed"), {name: tensor.flip(0) for name, tensor in batch("packed").items()}]
    stock = step(build("llama"), batches)
    rocm_accel.enable(anywhere=True)
    model = with_trl(build("llama", attn_implementation=implementation))
    assert_near(step(model, batches, kernel_runs.clear), stock, 1e-4)
    assert routes.calls("attention") == {"torch": 8}
    assert not kernel_runs


def test_a_policy_that_keeps_what_reading_a_mask_also_calls(routes):
    stock = step(build("llama"), [batch("left")])
    rocm_accel.enable(anywhere=True, rope="host")
    contexts = functools.partial(create_selective_checkpoint_contexts, [aten.cat.default, aten.view.default])
    model = build("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_near(step(model, [batch("left")]), stock, 1e-4)
    assert routes.calls("attention") == {"torch": 4}


@pytest.mark.parametrize(
    ("options", "kept", "runs"),
    [
        ({}, "flash", 1),
        ({}, "efficient", 2),
        ({"window": (2, 0)}, "efficient", 1),
        ({"dropout": 0.5}, "flash", 2),
    ],
)
def test_the_policy_decides_by_the_op_that_sdpa_would_call(rocm, kernel_runs, options, kept, runs):
    def block(q, k, v):
        return torch.nn.functional.dropout(rocm_accel.attention(q, k, v, causal=True, **options)).sin()

    def policy(context, op, *args, **kwargs):
        is_kept = op is getattr(aten, f"_scaled_dot_product_{kept}_attention").default
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    def results(function):
        torch.manual_seed(0)
        kernel_runs.clear()
        return results_and_gradients(function, torch.randn(3, 1, 9, 2, 16).half())

    rocm("2.13")
    rocm_accel.enable(hosts=[], attention="aotriton")
    expected = results(block)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    actual = results(functools.partial(checkpoint, block, use_reentrant=False, context_fn=contexts))
    assert all(map(torch.equal, actual, expected))
    assert len(kernel_runs) == runs

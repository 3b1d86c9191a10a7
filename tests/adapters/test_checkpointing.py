"""A recomputation runs what its forward ran, whatever changes in between."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import CheckpointError, CheckpointFunction, checkpoint

import rocm_accel
from tests.adapters.transformers.models import batch, build

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore:None of the inputs")
both_kinds = pytest.mark.parametrize("reentrant", [False, True])


def on():
    rocm_accel.enable(anywhere=True, rope="torch")


def other_settings():
    rocm_accel.enable(anywhere=True, rope="host", attention="host")


def checkpointed(reentrant, **changes):
    model = build("llama", **changes).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def gradients(model, between=lambda: None, around_forward=contextlib.nullcontext):
    inputs = batch("left")
    with around_forward():
        loss = model(**inputs, labels=inputs["input_ids"]).loss
    between()
    loss.backward()
    return [p.grad for p in model.parameters()]


@both_kinds
@pytest.mark.parametrize(
    ("first", "then"),
    [(on, rocm_accel.disable), (rocm_accel.disable, on), (on, other_settings), (other_settings, on)],
)
def test_a_switch_before_the_backward_takes_effect_after_it(routes, reentrant, first, then):
    def step(between):
        first()
        routes.reset()
        result = gradients(checkpointed(reentrant), between)
        return result, routes.calls("attention"), routes.calls("rope")

    expected = step(lambda: None)
    torch.testing.assert_close(step(then)[0], expected[0], rtol=0, atol=0)
    assert (routes.calls("attention"), routes.calls("rope")) == expected[1:]
    routes.reset()
    build("llama")(**batch("left"))
    assert routes.calls("attention") == ({"torch": 2} if then is on else {})


@both_kinds
def test_nested_checkpoints_around_the_public_ops(routes, reentrant):
    def inner(x):
        return rocm_accel.attention(x, x, x, causal=True).sin()

    def outer(x):
        return checkpoint(inner, x.cos(), use_reentrant=reentrant).tanh()

    rocm_accel.enable(hosts=[], attention="host")
    out = checkpoint(outer, torch.randn(1, 4, 2, 8, requires_grad=True), use_reentrant=reentrant)
    rocm_accel.disable()
    out.sum().backward()
    assert routes.calls("attention") == {"host": 3}


class OwnCheckpoint(torch.autograd.Function):
    """Of the kind that Megatron (tensor_parallel/random.py) and DeepSpeed (checkpointing.py) have."""

    @staticmethod
    def forward(ctx, function, x):
        assert not hasattr(ctx, "run_function")
        ctx.run_function, ctx.x, ctx.random_state = function, x.detach(), torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        assert ctx.run_function.training
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.random_state)
            ctx.run_function(ctx.x.requires_grad_()).backward(grad)
        ctx.run_function = None
        assert ctx.run_function is None
        del ctx.run_function
        return None, ctx.x.grad


class AttentionWithDropout(torch.nn.Module):
    def forward(self, x):
        return rocm_accel.attention(x, x, x, dropout=0.5)


@pytest.mark.parametrize(("first", "then"), [("aotriton", "host"), ("host", "aotriton"), ("host", None)])
def test_another_library_s_checkpoint_draws_the_same_dropout_after_a_switch(rocm, routes, first, then):
    def gradient(function, between):
        rocm_accel.enable(hosts=[], attention=first)
        torch.manual_seed(0)
        out = function(x := torch.randn(1, 9, 2, 16).half().requires_grad_())
        between()
        out.backward(torch.randn_like(out))
        return x.grad

    rocm("2.13")
    expected = gradient(AttentionWithDropout(), lambda: None)
    switch = (lambda: rocm_accel.enable(hosts=[], attention=then)) if then else rocm_accel.disable
    assert torch.equal(gradient(lambda x: OwnCheckpoint.apply(AttentionWithDropout(), x), switch), expected)
    assert routes.calls("attention") == {first: 3}


def test_a_failed_recomputation_switches_back():
    results = iter([torch.sin])
    on()
    out = checkpoint(
        lambda x: next(results, lambda x: 1 / 0)(x), torch.ones(1, requires_grad=True), use_reentrant=False
    )
    rocm_accel.disable()
    with pytest.raises(ZeroDivisionError):
        out.backward()
    assert rocm_accel.report().to_dict()["hosts"]["transformers"]["state"] == "off"
    assert not hasattr(CheckpointFunction._backward_cls, "run_function")


def test_a_patch_that_covers_only_the_forward(routes):
    from transformers.models.llama import modeling_llama

    @contextlib.contextmanager
    def watching():
        original = modeling_llama.rotate_half
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: original(x))
            yield

    stock = gradients(checkpointed(False), around_forward=watching)
    on()
    torch.testing.assert_close(gradients(checkpointed(False), around_forward=watching), stock)
    assert routes.calls("rope") == {"host": 4}
    gradients(checkpointed(False))
    assert routes.calls("rope") == {"host": 4, "torch": 4}


def with_mask_hook(hook):
    model = checkpointed(False)
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: [hook(kwargs["attention_mask"]), None][1], with_kwargs=True
    )
    return model


def test_a_mask_that_a_later_layer_reads(routes):
    stock = gradients(with_mask_hook(torch.Tensor.numpy))
    on()
    torch.testing.assert_close(gradients(with_mask_hook(torch.Tensor.numpy)), stock)
    assert routes.calls("attention") == {"torch": 4}


def test_a_mask_that_a_later_layer_edits_gets_advice():
    """Stock would recompute the first layer with the edited mask, and give a wrong gradient."""
    on()
    with pytest.raises(CheckpointError, match="Edit a copy of the mask"):
        gradients(with_mask_hook(lambda mask: mask.fill_(True)))

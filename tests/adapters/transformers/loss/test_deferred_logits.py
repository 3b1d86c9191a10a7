"""Whoever reads the logits of a fused loss gets stock's."""

import contextlib
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F

import rocm_accel
from rocm_accel.adapters.transformers.loss.deferred_logits import DeferredLogits
from rocm_accel.adapters.transformers.loss.head_call import HeadCall
from tests import tensor_uses
from tests.adapters.transformers.loss.support import (
    BACKEND,
    before_and_after,
    enable,
    gradients,
    labelled,
    tiny,
)
from tests.support import assert_near

TOLERANCE = 1e-5
CAPPED = {"model_type": "gemma2", "final_logit_softcapping": 2.0, "head_dim": 16}


@pytest.fixture(params=[{}, CAPPED], ids=["plain", "capped"])
def model(request, device):
    return tiny(device=device, **request.param)


@pytest.fixture
def compare(model, device, routes):
    def run(use, host=None, **options):
        def step():
            model.zero_grad()
            return [*use(model(**labelled(device), **options)), *gradients(model)]

        stock, ours = before_and_after(step)
        assert_near([x.detach() for x in ours], [x.detach() for x in stock], TOLERANCE)
        assert routes.calls("loss") == {BACKEND: 1} | ({"host": 1} if host else {})
        assert (host or "") in routes.reasons("loss")

    return run


def test_a_further_loss_on_a_slice_of_the_logits(compare):
    def use(outputs):
        loss, logits = outputs[:2]
        with torch.no_grad():
            best = logits.argmax(-1)
        (loss + logits[:, 2:, ::3].square().mean() + logits.half().float().mean()).backward()
        return [loss, logits, best]

    compare(use, return_dict=False)


def test_the_losses_gradient_reaches_hooks_on_the_logits(compare):
    def use(outputs):
        outputs.logits.register_hook(lambda grad: grad * 2)
        outputs.logits.retain_grad()
        outputs.loss.backward()
        return [outputs.logits.grad]

    compare(use, host="their gradient was asked for")


def test_the_losses_gradient_with_respect_to_the_logits(compare):
    compare(
        lambda outputs: torch.autograd.grad(outputs.loss, outputs.logits), host="their gradient was asked for"
    )


def test_an_edit_reaches_later_uses_but_not_earlier_copies(compare):
    def use(outputs):
        copy = outputs.logits.to(torch.float32, copy=True)
        outputs.logits[:, 1] *= 3
        (outputs.logits.square().mean() + copy.sin().mean()).backward()
        return [outputs.logits, copy]

    compare(use)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_logits_that_are_read_after_the_weights_have_changed(model, device, products, mode, dtype):
    def forward():
        with mode(), torch.autocast(device.type, dtype, enabled=dtype is not None):
            return model(**labelled(device), output_hidden_states=True)

    stock, ours = before_and_after(forward)
    assert ours.loss.dtype == stock.loss.dtype
    if ours.loss.requires_grad:
        ours.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    model.lm_head.weight.data.zero_()
    with torch.inference_mode():
        ours.hidden_states[-1].zero_()
    rocm_accel.disable()
    assert not products
    assert torch.equal(ours.logits, stock.logits)
    assert (ours.logits.dtype, ours.logits.requires_grad) == (stock.logits.dtype, stock.logits.requires_grad)
    assert len(products) == 1


def test_the_copy_of_the_weight_is_freed_with_the_logits(model, device):
    enable()
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        outputs = model(**labelled(device))
        loss, copy = outputs.loss, weakref.ref(outputs.logits.head.operands[1])
        del outputs
        # As with stock, the graph keeps the result of a soft cap until the backward pass.
        assert (copy() is None) == (model.config.model_type == "llama")
        loss.backward()
        assert copy() is None


def test_logits_can_be_saved_and_given_to_compiled_code(compare):
    def use(outputs):
        doubled = torch.compile(lambda x: x * 2, backend="eager")(outputs.logits)
        torch.save(outputs.logits, file := io.BytesIO())
        file.seek(0)
        return [doubled, torch.load(file)]

    compare(use)


@pytest.mark.once
def test_every_method_of_a_tensor_gives_the_real_logits_result():
    operands = torch.randn(1, 2, 8), torch.randn(4, 8, requires_grad=True), None

    def deferred():
        logits = DeferredLogits.of(call := HeadCall("", None, operands, (False, False, False)))
        call.close()
        return logits

    different = tensor_uses.differences(deferred, lambda: F.linear(*operands))
    # These name the autograd node.
    assert different == ["__format__", "__repr__", "__str__", "grad_fn"]

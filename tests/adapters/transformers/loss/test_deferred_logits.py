"""Whoever reads the logits of a fused loss gets stock's."""

import contextlib
import copy
import dataclasses
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

import rocm_accel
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
READ = "its logits were read"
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

    compare(use, host=READ)


def test_the_losses_gradient_reaches_hooks_on_the_logits(compare):
    def use(outputs):
        outputs.logits.register_hook(lambda grad: grad * 2)
        outputs.logits.retain_grad()
        outputs.loss.backward()
        return [outputs.logits.grad]

    compare(use, host=READ)


def test_the_losses_gradient_with_respect_to_the_logits(compare):
    compare(lambda outputs: torch.autograd.grad(outputs.loss, outputs.logits), host=READ)


def test_an_edit_reaches_later_uses_but_not_earlier_copies(compare):
    def use(outputs):
        copied = outputs.logits.to(torch.float32, copy=True)
        outputs.logits[:, 1] *= 3
        (outputs.logits.square().mean() + copied.sin().mean()).backward()
        return [outputs.logits, copied]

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


def _kept_weight(outputs):
    return dict.__getitem__(outputs, "logits").head.operands[1]


def test_the_copy_of_the_weight_is_freed_with_the_output(model, device):
    enable()
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        outputs = model(**labelled(device))
        loss, kept = outputs.loss, weakref.ref(_kept_weight(outputs))
        del outputs
        assert kept() is None
        loss.backward()


def test_logits_that_are_smaller_than_the_head_are_kept_in_its_place(device, routes):
    model = tiny(device=device, hidden_size=64)
    stock, ours = before_and_after(lambda: model(**labelled(device)))
    assert not dict.__getitem__(ours, "logits").head.operands
    assert torch.equal(ours.logits, stock.logits)
    assert routes.calls("loss") == {BACKEND: 1}


def test_a_frozen_head_is_borrowed_and_must_not_change_before_the_logits_are_read(model, device):
    weight = model.lm_head.weight.requires_grad_(False)
    stock, ours = before_and_after(lambda: model(**labelled(device)))
    later = model(**labelled(device))
    assert _kept_weight(ours).data_ptr() == weight.data_ptr()
    assert torch.equal(ours.logits, stock.logits)
    weight.data[3, 1] += 1
    with pytest.raises(RuntimeError, match=r"frozen head of \w+ has changed"):
        later.logits.sum()


@pytest.mark.parametrize("edit", [lambda w: w.mul_(0.5), torch.Tensor.neg_, lambda w: w.copy_(w.roll(1, 1))])
def test_a_head_that_changes_before_the_backward_pass_raises(device, edit):
    model = tiny(device=device, hidden_size=512)
    enable()
    loss = model(**labelled(device)).loss
    edit(model.lm_head.weight.data)
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        loss.backward()


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize(("dtype", "reads_logits"), [(torch.float32, True), (torch.float16, False)])
def test_a_bias_may_change_before_the_backward_pass(device, routes, dtype, reads_logits, through_data):
    """Stock's backward pass never reads the bias. In these two cases, ours computes the logits again."""

    def work():
        model = tiny("phi", device).to(dtype)
        outputs, bias = model(**labelled(device)), model.lm_head.bias
        loss = outputs.loss + (outputs.logits.mean() if reads_logits else 0)
        (bias.data if through_data else bias.detach())[::2] += 3
        loss.backward()
        return gradients(model)

    stock, ours = before_and_after(work)
    assert_near(ours, stock, max(TOLERANCE, 2 * torch.finfo(dtype).eps))
    assert routes.calls("loss")[BACKEND] == 1


def test_threads_that_read_at_once_get_one_plain_tensor(model, device):
    enable()
    outputs = model(**labelled(device))
    with ThreadPoolExecutor(8) as pool:
        read = list(pool.map(lambda _: outputs.logits, range(8)))
    assert {(type(x), id(x)) for x in read} == {(torch.Tensor, id(outputs.logits))}


def test_logits_that_are_read_between_two_derivatives(model, compare):
    def use(outputs):
        (gradient,) = torch.autograd.grad(outputs.loss, model.model.norm.weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), outputs.logits)

    compare(use, host=READ)


READERS = {
    "attribute": lambda outputs: outputs.logits,
    "key": lambda outputs: outputs["logits"],
    "get": lambda outputs: outputs.get("logits"),
    "index": lambda outputs: outputs[1],
    "slice": lambda outputs: outputs[:2][1],
    "values": lambda outputs: list(outputs.values())[1],
    "dict": lambda outputs: dict(outputs)["logits"],
    "keywords": lambda outputs: (lambda logits, **_: logits)(**outputs),
    "vars": lambda outputs: vars(outputs)["logits"],
    "replace": lambda outputs: dataclasses.replace(outputs, loss=None).logits,
    "pytree": lambda outputs: torch.utils._pytree.tree_leaves(outputs)[1],
    "copy": lambda outputs: copy.copy(outputs).logits,
    "pickle": lambda outputs: pickle.loads(pickle.dumps(outputs)).logits,
}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gets_a_plain_tensor_and_leaves_the_hosts_output(model, device, products, reader):
    stock, ours = before_and_after(lambda: model(**labelled(device), use_cache=False))
    assert ours[0] is ours["loss"] is ours.loss
    assert not products
    logits = READERS[reader](ours)
    assert type(logits) is torch.Tensor
    assert torch.equal(logits, stock.logits)
    assert type(ours) is CausalLMOutputWithPast


def test_an_edit_through_a_view_after_the_loss_scales_only_later_gradients(compare):
    def use(outputs):
        logits = outputs.logits
        logits[:, 2:].div_(3)
        (outputs.loss + logits.square().mean()).backward()
        return [logits]

    compare(use, host=READ)


def test_saved_tensor_hooks_get_plain_tensors(model, device, products):
    kinds = set()

    def step():
        model.zero_grad()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kinds.add(type(x)) or x.detach(), lambda x: x
        ):
            model(**labelled(device)).loss.backward()
        return gradients(model)

    assert_near(*before_and_after(step), TOLERANCE)
    assert kinds <= {torch.Tensor, torch.nn.Parameter}
    assert not products


def test_logits_are_computed_without_the_modes_of_their_reader(model, device):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return 2 * result if isinstance(result, torch.Tensor) else result

    stock, ours = before_and_after(lambda: model(**labelled(device)))
    with Doubling(), torch.autocast(device.type), torch.no_grad():
        logits = ours.logits
    assert torch.equal(logits, stock.logits)
    assert logits.requires_grad


def test_logits_can_be_saved_and_given_to_compiled_code(compare):
    def use(outputs):
        doubled = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)(outputs.logits)
        torch.save(outputs.logits, file := io.BytesIO())
        file.seek(0)
        return [doubled, torch.load(file)]

    compare(use)


def test_the_whole_output_can_be_given_to_compiled_code(compare):
    def use(outputs):
        torch.compile(lambda x: x.loss + x.logits.square().mean(), backend="aot_eager")(outputs).backward()
        return []

    compare(use, host=READ)

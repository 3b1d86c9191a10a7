import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import rocm_accel
from rocm_accel import linear_cross_entropy, registry
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients


@pytest.fixture(params=["triton", "torch"])
def backend(request, routes):
    rocm_accel.enable(hosts=[], loss=request.param, strict=True)
    yield registry.backend("loss", request.param)
    assert routes.backends("loss") == {request.param}


def stock(hidden, weight, labels, bias=None, scale=1.0, softcap=None, **options):
    """As a model in transformers does it."""
    logits = F.linear(hidden, weight, bias) * scale
    if softcap is not None:
        logits = torch.tanh(logits / softcap) * softcap
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    return loss.view(labels.shape) if loss.ndim else loss


def operands(device, tokens=8, vocabulary=15, width=16, dtype=torch.float32):
    hidden, weight = torch.randn(tokens, width), torch.randn(vocabulary, width) * 2 / width**0.5
    labels = torch.randint(vocabulary, (tokens,), device=device)
    return hidden.to(device, dtype), weight.to(device, dtype), labels


def compare(inputs, labels, **options):
    def run(function, dtype=None):
        return results_and_gradients(lambda h, w, *b: function(h, w, labels, *b, **options), inputs, dtype)

    assert_as_accurate(run(linear_cross_entropy), run(stock), run(stock, torch.float64))


class Products(TorchDispatchMode):
    """The shapes of the matrix products' results."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if "mm" in op.__name__:
            self.shapes.append(tuple(result.shape))
        return result


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"scale": 8.0}, {"scale": 5.0, "softcap": 2.0}, {"softcap": 50.0}])
def test_loss_and_gradients(backend, device, reduction, options):
    hidden, weight, labels = operands(device, dtype=torch.float16)
    labels[2:4] = -100
    bias = torch.randn(15).to(hidden)
    compare([hidden.view(2, 4, 16), weight, bias], labels.view(2, 4), reduction=reduction, **options)


@pytest.mark.parametrize(
    ("vocabulary", "softcap"), [(1, 50.0), (15, None), (15, 2.0), (15, 50.0), (32768, None), (70001, 2.0)]
)
def test_vocabularies_in_fp32(backend, device, vocabulary, softcap):
    hidden, weight, labels = operands(device, 32 if vocabulary < 100 else 3, vocabulary, 8)
    labels[0], labels[1] = 0, vocabulary - 1

    def run(function, dtype=None):
        return results_and_gradients(
            lambda h, w: function(h, w, labels, softcap=softcap), [hidden, weight], dtype
        )

    ours, host, exact = run(linear_cross_entropy), run(stock), run(stock, torch.float64)
    assert_as_accurate(ours, host, exact)


def test_strided_inputs_are_read_and_never_written(backend, device):
    hidden, weight, labels = operands(device, 16, dtype=torch.float16)
    hidden, weight, labels = hidden[::2, ::2], weight.T.contiguous()[:8].T, labels[::2]
    before = [x.clone() for x in (hidden, weight, labels)]
    compare([hidden, weight], labels)
    assert all(map(torch.equal, before, (hidden, weight, labels)))


@pytest.mark.parametrize("learning", [(True, False), (False, True), (False, False)])
def test_only_the_gradients_that_are_needed_are_computed(backend, device, learning):
    hidden, weight, labels = operands(device)
    linear_cross_entropy(hidden, weight, labels)
    inputs = [x.requires_grad_(learns) for x, learns in zip((hidden, weight), learning, strict=True)]
    with Products() as products:
        loss = linear_cross_entropy(*inputs, labels)
    assert len(products.shapes) == 1 + sum(learning)
    assert loss.requires_grad == any(learning)
    for x in filter(lambda x: x.requires_grad, inputs):
        assert_near(
            torch.autograd.grad(3 * loss, x), torch.autograd.grad(3 * stock(*inputs, labels), x), 2e-6
        )


def test_logits_are_made_in_chunks_and_only_for_tokens_with_a_label(backend, device, monkeypatch):
    monkeypatch.setattr(backend, "chunk_step", 2)
    monkeypatch.setattr(backend, "shortest_chunk", 1)
    hidden, weight, labels = operands(device, 30)
    labels[:15] = -100
    linear_cross_entropy(hidden, weight, labels)
    with Products() as products:
        linear_cross_entropy(hidden, weight, labels)
    assert products.shapes == [(4, 15), (4, 15), (4, 15), (3, 15)]
    compare([hidden.half(), weight.half()], labels)


def test_a_few_tokens_without_a_label_stay_in_their_chunk(backend, device):
    hidden, weight, labels = operands(device, 64, dtype=torch.float16)
    labels[labels == 3], labels[5] = 4, 3
    compare([hidden, weight], labels, ignore_index=3)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_no_label_at_all_gives_zero_gradients(backend, device, reduction):
    hidden, weight, labels = operands(device)
    labels[:] = -100
    ours, theirs = (
        results_and_gradients(lambda h, w, f=f: f(h, w, labels, reduction=reduction), [hidden, weight])
        for f in (linear_cross_entropy, stock)
    )
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=0, atol=0)


def test_words_that_a_bias_rules_out(backend, device):
    hidden, weight, labels = operands(device, 2, 32790, 8, torch.float16)
    bias = torch.zeros(32790).to(hidden).index_fill(0, torch.arange(32780, device=device), -torch.inf)
    compare([hidden, weight, bias], labels.fill_(32785))


@pytest.mark.parametrize("chunks", [1, 4, 16, 1024])
def test_the_error_does_not_grow_with_the_number_of_chunks(device, monkeypatch, routes, chunks):
    name = "triton" if device.type == "cuda" else "torch"
    rocm_accel.enable(hosts=[], loss=name)
    monkeypatch.setattr(registry.backend("loss", name), "chunk_length", lambda tokens: -(-tokens // chunks))
    hidden, weight, labels = operands(device, 4096, 128, 32, torch.bfloat16)
    ours, host, exact = (
        results_and_gradients(lambda h, w, f=f: 0.3 * f(h, w, labels), [hidden, weight], dtype)
        for f, dtype in ((linear_cross_entropy, None), (stock, None), (stock, torch.float64))
    )
    for actual, rival, wanted in zip(ours[1:], host[1:], exact[1:], strict=True):
        assert (actual - wanted).norm() <= 2 * (rival - wanted).norm()
    assert routes.calls("loss") == {name: 1}


def test_fp16_gradients_rely_on_the_loss_scale_as_stock_does(backend, device):
    hidden, weight, labels = operands(device, 4, 32000, 8, torch.float16)

    def gradients(function, loss_scale):
        inputs = [hidden.requires_grad_(), weight.requires_grad_()]
        return torch.autograd.grad(function(*inputs, labels) * loss_scale, inputs)

    ours, theirs = gradients(linear_cross_entropy, 2**12), gradients(stock, 2**12)
    assert (ours[1] == 0).sum() <= (theirs[1] == 0).sum() < (gradients(stock, 1)[1] == 0).sum()
    assert not any(x.isfinite().all() for x in gradients(linear_cross_entropy, 2**22))


def test_a_second_backward_pass_and_a_second_derivative(backend, device):
    table, _, labels = operands(device, 15)

    def derivatives(function):
        weight = table.clone().requires_grad_()
        loss = function(weight.sin(), weight, labels)
        twice = [torch.autograd.grad(factor * loss, weight, retain_graph=True)[0] for factor in (2, 3)]
        (first,) = torch.autograd.grad(loss, weight, create_graph=True)
        return [*twice, first.detach(), *torch.autograd.grad(first.square().sum(), weight)]

    assert_near(derivatives(linear_cross_entropy), derivatives(stock), 2e-6)


def test_autocast_casts_the_operands(backend, device):
    hidden, weight, labels = operands(device)

    def run(function):
        return results_and_gradients(
            torch.autocast(device.type, torch.float16)(lambda h, w: function(h, w, labels)), [hidden, weight]
        )

    assert_near(run(linear_cross_entropy), run(stock), 2e-3)
    assert [x.dtype for x in run(linear_cross_entropy)] == [torch.float32] * 3


@pytest.mark.parametrize("label", [15, -1])
def test_a_label_outside_the_vocabulary_is_named(backend, device, label):
    hidden, weight, labels = operands(device)
    labels[3] = label
    with pytest.raises(IndexError, match=f"labels holds {label}, .* vocabulary of 15"):
        linear_cross_entropy(hidden, weight, labels)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.zeros(8)}, TypeError, "labels must be an int32 or int64 tensor"),
        ({"labels": torch.zeros(7, dtype=torch.long)}, ValueError, r"labels has shape \(7,\)"),
        ({"weight": torch.zeros(16, 15)}, ValueError, "takes a width of 15"),
        ({"weight": torch.zeros(16)}, ValueError, "weight must be"),
        ({"weight": torch.zeros(15, 16).half()}, TypeError, "weight is torch.float16"),
        ({"bias": torch.zeros(16)}, ValueError, "the vocabulary is 15"),
        ({"reduction": "average"}, ValueError, "reduction must be one of"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("hidden", "weight", "labels"), operands("cpu"), strict=True))
    with pytest.raises(error, match=message):
        linear_cross_entropy(**arguments | change)


def test_no_tokens_and_function_transforms_run_the_formula(routes):
    hidden, weight, labels = operands("cpu")
    assert linear_cross_entropy(hidden[:0], weight, labels[:0], reduction="sum") == 0
    ours, theirs = (torch.func.grad(f)(hidden, weight, labels) for f in (linear_cross_entropy, stock))
    assert_near([ours], [theirs], 1e-6)
    assert routes.calls("loss") == {"host": 2}


@needs_gpu
def test_a_chunk_with_more_than_2_to_the_31_logits(routes):
    hidden, weight, labels = operands("cuda", 16384, 2**19 + 2**15, 16, torch.bfloat16)
    losses = linear_cross_entropy(hidden.requires_grad_(), weight, labels, reduction="none")
    expected = stock(hidden[-8:], weight, labels[-8:], reduction="none")
    ours, theirs = (torch.autograd.grad(x.sum(), hidden)[0][-8:] for x in (losses, expected))
    assert_near([losses[-8:].detach(), ours], [expected.detach(), theirs], 2e-2)
    assert routes.calls("loss") == {"triton": 1}

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import rocm_accel
from tests.support import Products, assert_as_accurate, assert_near, needs_gpu, results_and_gradients

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def operands(device, dtype=SINGLE, adapter_dtype=None, tokens=(3, 50), inputs=600, outputs=70, rank=8):
    x, weight = torch.randn(*tokens, inputs), torch.randn(outputs, inputs) / inputs**0.5
    a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5
    return [
        *(t.to(device, dtype) for t in (x, weight)),
        *(t.to(device, adapter_dtype or dtype) for t in (a, b)),
    ]


def as_peft(x, weight, a, b, scale=1.0, dropout=0.0):
    base = F.linear(x, weight)
    return (base + F.linear(F.linear(F.dropout(x.to(a.dtype), dropout), a), b) * scale).to(base.dtype)


def use(backend, device, dtype=SINGLE):
    if (backend, device.type, dtype) == ("triton", "cpu", BRAIN):
        pytest.skip("Triton's interpreter gets bf16 wrong")
    rocm_accel.enable(hosts=[], lora=backend)


def compare(tensors, autocast=None, **options):
    def run(function, dtype=None):
        def cast(*given):
            torch.manual_seed(1)
            with torch.autocast(tensors[0].device.type, autocast, enabled=bool(autocast) and not dtype):
                return function(*given, **options)

        return results_and_gradients(cast, tensors, dtype)

    assert_as_accurate(run(rocm_accel.lora_linear), run(as_peft), run(as_peft, torch.float64))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("narrow", [HALF, BRAIN])
@pytest.mark.parametrize("form", ["16 bits", "fp32 adapters", "autocast", "fp32 under autocast"])
def test_it_is_as_accurate_as_peft(device, routes, backend, narrow, form):
    use(backend, device, narrow)
    dtype = SINGLE if form == "fp32 under autocast" else narrow
    tensors = operands(device, dtype, narrow if form == "16 bits" else SINGLE)
    compare(tensors, narrow if "autocast" in form else None, scale=1.7)
    assert routes.calls("lora") == {backend: 1}


@needs_gpu
@pytest.mark.parametrize("narrow", [HALF, BRAIN])
@pytest.mark.parametrize("rank", [1, 16, 72, 256])
@pytest.mark.parametrize("autocast", [False, True])
def test_long_sums_keep_the_adapter_s_precision(device, routes, narrow, rank, autocast):
    use("triton", device)
    compare(operands(device, narrow, SINGLE, (8191,), 4096, 1032, rank), narrow if autocast else None)
    assert routes.calls("lora") == {"triton": 1}


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_young_fp32_adapter_does_not_underflow_in_an_fp16_model(device, backend):
    use(backend, device)
    tensors = operands(device, HALF, SINGLE)
    tensors[3] *= 1e-9
    compare(tensors)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_new_adapter_changes_no_bit(device, backend):
    use(backend, device)
    x, weight, a, b = operands(device, HALF, SINGLE)
    assert torch.equal(rocm_accel.lora_linear(x, weight, a, b.zero_()), F.linear(x, weight))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("adapter_dtype", [HALF, SINGLE])
def test_dropout_draws_what_torch_s_layer_would(device, routes, backend, adapter_dtype):
    use(backend, device)
    tensors, found = operands(device, HALF, adapter_dtype), []
    for function in (rocm_accel.lora_linear, as_peft):
        torch.manual_seed(1)
        found.append(results_and_gradients(lambda *xs, f=function: f(*xs, dropout=0.3), tensors))
        found[-1].append(torch.rand(8, device=device))
    assert_near(*found, 3e-3)
    assert routes.calls("lora") == {backend: 1}


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_any_strides_and_any_axes(device, backend):
    use(backend, device)
    x, weight, a, b = operands(device, HALF, SINGLE, inputs=40)
    for given in (
        x.transpose(0, 1),
        x[0, 0],
        x[None, None, :, ::2],
        x.mT.contiguous().mT,
        x[:, :1].expand_as(x),
    ):
        compare([given, weight, a.T.contiguous().T, b.T.contiguous().T])
    leaves = [t.requires_grad_() for t in (x, a, b)]
    summed = (
        torch.autograd.grad(f(x, weight, a, b).sum(), leaves) for f in (rocm_accel.lora_linear, as_peft)
    )
    assert_near(*summed, 2e-3)


@needs_gpu
def test_offsets_past_2_to_the_31(device):
    use("triton", device)
    x, weight, a, b = operands(device, BRAIN, SINGLE, (4,), 64)
    spread = x.new_empty(2**32 + 64).as_strided(x.shape, (2**30 + 8, 1)).copy_(x)
    ours = results_and_gradients(lambda a, b: rocm_accel.lora_linear(spread, weight, a, b), [a, b])
    assert_near(ours, results_and_gradients(lambda a, b: as_peft(x, weight, a, b), [a, b]), 1e-2)


@pytest.mark.parametrize("learning", ["x", "a", "b", "ab", "xab"])
def test_only_what_learns_costs_a_product(learning):
    x, weight, a, b = operands("cpu")
    leaves = [t.requires_grad_() for name, t in zip("xab", (x, a, b), strict=True) if name in learning]
    found, costs = [], []
    for function in (rocm_accel.lora_linear, as_peft):
        with Products() as counter:
            found.append(torch.autograd.grad(function(x, weight, a, b).square().sum(), leaves))
        costs.append(counter.flops)
    assert_near(*found, 1e-5)
    assert costs[0] == costs[1]


def test_a_checkpoint_does_not_compute_its_last_product_again():
    x, weight, a, b = operands("cpu")
    leaves, costs, found = [t.requires_grad_() for t in (x, a, b)], [], []
    for function in (rocm_accel.lora_linear, as_peft):
        loss = checkpoint(function, x, weight, a, b, use_reentrant=False).square().sum()
        with Products() as counter:
            found.append(torch.autograd.grad(loss, leaves))
        costs.append(counter.flops)
    assert_near(*found, 1e-5)
    assert costs[1] - costs[0] == 2 * 150 * weight.numel()


def test_a_base_layer_may_pass_no_gradient_back(monkeypatch):
    x, weight, a, b = operands("cpu")
    monkeypatch.setattr(F, "linear", lambda x, weight, bias: x.detach() @ weight.T)
    ours = results_and_gradients(lambda x: rocm_accel.lora_linear(x, weight, a, b), [x])
    assert_near(ours, results_and_gradients(lambda x: x.detach() @ weight.T + x @ a.T @ b.T, [x]), 1e-5)


def test_second_derivatives(routes):
    tensors = [t.requires_grad_() for t in operands("cpu", torch.float64, None, (2,), 5, 3, 2)]
    assert torch.autograd.gradgradcheck(lambda *xs: rocm_accel.lora_linear(*xs, scale=0.5), tensors)
    assert routes.backends("lora") == {"torch"}


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_result_may_be_edited_and_the_input_may_not(device, backend):
    use(backend, device)
    x, weight, a, b = (t.requires_grad_() for t in operands(device, HALF, SINGLE, inputs=40))
    edited = (
        torch.autograd.grad(f(x, weight, a, b).mul_(2).sum(), b) for f in (rocm_accel.lora_linear, as_peft)
    )
    assert_near(*edited, 1e-3)
    result = rocm_accel.lora_linear(hidden := x * 1, weight.detach(), a, b)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="the op 'lora' kept its input"):
        result.sum().backward()


def test_it_compiles_whole():
    compiled = torch.compile(rocm_accel.lora_linear, fullgraph=True, backend="aot_eager")
    tensors = operands("cpu")
    assert_near(results_and_gradients(compiled, tensors), results_and_gradients(as_peft, tensors), 1e-5)


def test_no_tokens_and_no_rank():
    for sizes in ({"tokens": (0,)}, {"rank": 0}):
        tensors = operands("cpu", **sizes)
        assert_near(*(results_and_gradients(f, tensors) for f in (rocm_accel.lora_linear, as_peft)), 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "x must be a tensor"),
        ({"x": torch.zeros(2, 3)}, "weight of shape"),
        ({"a": torch.zeros(8, 3)}, r"a must be \[rank, 600\]"),
        ({"b": torch.zeros(70, 3)}, r"b must be \[70, 8\]"),
        ({"b": torch.zeros(70, 8).half()}, "b is torch.float16, but a is"),
        ({"weight": torch.zeros(70, 600).half()}, "weight is torch.float16, but x is"),
        ({"bias": torch.zeros(3)}, r"bias must be \[70\]"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"dropout": 1}, "dropout must be"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rocm_accel.lora_linear(**dict(zip(("x", "weight", "a", "b"), operands("cpu"), strict=True)) | change)

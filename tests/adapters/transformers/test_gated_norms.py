import copy
import inspect

import pytest
import torch
from torch import nn
from transformers import activations

import rocm_accel
from rocm_accel.adapters.probing import norms
from rocm_accel.measuring.workloads.layer_kinds import unserved_in
from tests.adapters.transformers.models import HYBRIDS, batch, build, generate, logits_and_gradients
from tests.adapters.transformers.test_norm_and_glu import enable, host_class
from tests.support import assert_near, needs_gpu, results_and_gradients

NORMS = {
    "Qwen3-Next": ("qwen3_next.Qwen3NextRMSNormGated", {}),
    "Kimi": ("kimi_linear.KimiLinearRMSNormGated", {}),
    "Zamba2": ("zamba2.Zamba2RMSNormGated", {"group_size": 16}),
    "Falcon-H1": ("falcon_h1.FalconH1RMSNormGated", {"n_groups": 2}),
    "Falcon-H1, gate first": ("falcon_h1.FalconH1RMSNormGated", {"norm_before_gate": False}),
}
_HALF, _SINGLE = torch.float16, torch.float32
#: These are the dtypes of the input, the gate and the weight.
DTYPES = {
    "bf16": (torch.bfloat16,) * 3,
    "fp16": (_HALF,) * 3,
    "fp32 input": (_SINGLE, _HALF, _HALF),
    "autocast": (_HALF, _HALF, _SINGLE),
}


def norm_and_inputs(name, device, dtypes=(_SINGLE,) * 3, tokens=9):
    path, options = NORMS[name]
    try:
        module = host_class(path)(48, eps=3e-3, **options).to(device, dtypes[2])
    except ImportError:
        pytest.skip("this transformers lacks the model")
    torch.manual_seed(0)
    nn.init.normal_(module.weight)
    x, gate = torch.randn(2, tokens, 48, device=device) / 16, torch.randn(2, tokens, 96, device=device)
    return module, x.to(dtypes[0]), gate.to(dtypes[1])[..., 48:]


def run(module, *inputs):
    def function(weight, *inputs):
        return torch.func.functional_call(module, {"weight": weight}, inputs)

    return results_and_gradients(function, [module.weight, *inputs])


def assert_as_stock(module, *inputs):
    """The patches stay in place, so that what the probe has remembered is put to the test."""
    ours, kind = run(module, *inputs), type(module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "forward", inspect.unwrap(kind.forward))
        stock = run(module, *inputs)
    assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in stock]
    assert_near(ours, stock, 8 * max(torch.finfo(y.dtype).eps for y in stock))
    assert (~torch.isclose(ours[0], stock[0], rtol=1e-5, atol=0)).float().mean() < 0.01


def qwen_with_a_table(device):
    module, *inputs = norm_and_inputs("Qwen3-Next", device)
    if not hasattr(module, "activation"):
        pytest.skip("this transformers always uses SiLU")
    return module, *inputs


@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize("name", NORMS)
def test_each_class_keeps_its_order_rounding_and_result_dtype(device, routes, name, dtypes):
    module, x, gate = norm_and_inputs(name, device, DTYPES[dtypes])
    enable()
    with torch.autocast(device.type, _HALF, enabled=dtypes == "autocast"):
        assert_as_stock(module, x, gate)
    # Triton's interpreter has no bf16.
    assert routes.calls("norm") == {"torch" if (device.type, dtypes) == ("cpu", "bf16") else "triton": 1}


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_hybrids_train_and_generate_as_stock(device, routes, model_type):
    model, inputs = build(model_type, device, **HYBRIDS[model_type]), batch("plain", device)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            nn.init.normal_(parameter, 0.5, 0.2)
    stock = logits_and_gradients(model, inputs)
    tokens, _ = generate(model, inputs, max_new_tokens=2)
    enable("triton")
    assert_near(logits_and_gradients(model, inputs), stock, 1e-4)
    assert routes.calls("norm") == {"triton": sum("RMSNorm" in type(x).__name__ for x in model.modules())}
    assert torch.equal(generate(model, inputs, max_new_tokens=2)[0], tokens)
    assert routes.backends("norm") == {"triton"}


def test_each_way_to_pass_a_gate_or_none(device, routes):
    module, x, gate = norm_and_inputs("Zamba2", device)
    calls = [
        lambda: module(x, gate=gate),
        lambda: module(gate=gate, hidden_states=x),
        lambda: module(x),
        lambda: module(x, None),
        lambda: module(x, gate=None),
    ]
    stock = [call().detach() for call in calls]
    enable()
    assert_near([call().detach() for call in calls], stock, 1e-6)
    assert routes.calls("norm") == {"triton": len(calls)}
    for args, kwargs in (((x, gate), {"gate": gate}), ((x,), {"z": gate}), ((x, gate, gate), {})):
        with pytest.raises(TypeError, match="forward"):
            module(*args, **kwargs)


def test_a_gate_that_broadcasts_or_is_missing_is_the_host_s(device, routes):
    module, x, gate = norm_and_inputs("Qwen3-Next", device)
    enable()
    assert_as_stock(module, x, gate[:1])
    with pytest.raises(AttributeError, match="NoneType"):
        module(x, None)
    assert routes.calls("norm") == {"host": 2}
    assert "its gate differs from its input in shape" in routes.reasons("norm")


def test_a_single_token_keeps_the_shape_that_the_host_gives_it(device, routes):
    module, x, gate = norm_and_inputs("Falcon-H1, gate first", device)
    keeps_the_axis = module(x[:, :1]).ndim == 3
    enable()
    assert_as_stock(module, x, gate)
    assert_as_stock(module, x[:, :1], gate[:, :1])
    assert routes.calls("norm") == ({"triton": 2} if keeps_the_axis else {"triton": 1, "host": 1})


def test_changed_attributes_are_followed(device, routes):
    module, x, gate = norm_and_inputs("Falcon-H1", device)
    enable()
    for change in ({}, {"norm_before_gate": False}, {"n_groups": 3}, {"variance_epsilon": 1e-5}):
        vars(module).update(change)
        assert_as_stock(module, x, gate)
    assert routes.calls("norm") == {"triton": 4}


def test_the_activation_is_followed_and_probed_once(device, routes, monkeypatch):
    probes, probe = [], norms.recognise
    monkeypatch.setattr(norms, "recognise", lambda *arguments: probes.append(1) or probe(*arguments))
    module, x, gate = qwen_with_a_table(device)
    enable()
    for module.activation in ("silu", "silu", "sigmoid", "swish", "gelu", "silu"):
        assert_as_stock(module, x, gate)
    assert (len(probes), routes.calls("norm")) == (4, {"triton": 5, "host": 1})


def _tanh_when_long(_, x):
    """A probe's few rows would take this for SiLU."""
    return x.tanh() if x.shape[1] > 8 else nn.functional.silu(x)


@pytest.mark.parametrize("change", ["entry", "forward", "function", "look-up", "global hook"])
def test_an_activation_that_the_user_has_changed_runs(device, routes, monkeypatch, request, change):
    module, x, gate = qwen_with_a_table(device)
    table, own = activations.ACT2FN, type("Own", (nn.Module,), {"forward": _tanh_when_long})
    enable()
    before, kind = module(x, gate), type(table["silu"])
    if change == "entry":
        # Reading the entry gives a layer, which monkeypatch would put back in place of its class.
        request.addfinalizer(lambda: table.update(silu=kind))
        table["silu"] = own
    elif change == "forward":
        monkeypatch.setattr(kind, "forward", _tanh_when_long)
    elif change == "function":
        monkeypatch.setattr(nn.functional, "silu", lambda x: x.tanh())
    elif change == "look-up":
        monkeypatch.setattr(type(table), "__getitem__", lambda *_: own())
    else:
        hook = nn.modules.module.register_module_forward_hook(lambda m, _, y: -y if type(m) is kind else y)
        request.addfinalizer(hook.remove)
    assert not torch.allclose(module(x, gate), before, atol=0.1)
    assert_as_stock(module, x, gate)
    assert routes.calls("norm") == {"triton": 1, "host": 2}
    assert "runs code that is not stock" in routes.reasons("norm")


def test_a_subclass_s_own_code_and_a_hook_run(device, routes):
    module, x, gate = norm_and_inputs("Zamba2", device)

    class Narrower(type(module)):
        group_size = property(lambda self: 8)

    altered = copy.deepcopy(module)
    altered.__class__ = Narrower
    module.register_forward_pre_hook(lambda _, args: (args[0], -args[1]))
    stock = [norm(x, gate).detach() for norm in (module, altered)]
    enable()
    assert_near([norm(x, gate).detach() for norm in (module, altered)], stock, 1e-6)
    assert routes.calls("norm") == {"triton": 1, "host": 1}


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_doctor_does_not_list_a_gated_norm_that_is_served(model_type):
    model = build(model_type, "meta", torch.bfloat16, **HYBRIDS[model_type])
    assert [row for row in unserved_in(model) if "Norm" in row["layer"]] == []


def test_doctor_lists_one_that_is_not():
    module = qwen_with_a_table("cpu")[0]
    module.activation = "gelu"
    assert [row["reason"] for row in unserved_in(module)] == ["norm: it computes no RMSNorm that we know"]


@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_traces_the_host_s_formula(device, routes, recorder):
    module, x, gate = norm_and_inputs("Zamba2", device)
    stock = module(x, gate).detach()
    enable()
    compiled = torch.compile(module, backend=recorder.backend, fullgraph=True)
    assert_near([compiled(x, gate).detach()], [stock], 1e-6)
    assert recorder.count("rsqrt") == 1
    assert "torch.compile traced" in routes.reasons("norm")


@needs_gpu
@pytest.mark.parametrize("name", ["Qwen3-Next", "Zamba2"])
def test_a_call_is_captured_in_a_graph(routes, name):
    module, x, gate = norm_and_inputs(name, "cuda", DTYPES["bf16"], tokens=1)
    rocm_accel.enable(anywhere=True, norm="triton")
    with torch.no_grad():
        module(x, gate)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = module(x, gate)
        x.normal_(), gate.normal_()
        graph.replay()
        assert torch.equal(out, module(x, gate))
    assert routes.calls("norm") == {"triton": 3}

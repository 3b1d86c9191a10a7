import copy
import gc
import importlib
import inspect
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import rocm_accel
from rocm_accel.adapters.probing import norms
from tests.adapters.transformers.models import IS_V5, batch, build, generate, logits_and_gradients
from tests.support import assert_as_accurate, assert_near, results_and_gradients

_OTHERS_OFF = dict.fromkeys(set(rocm_accel.registry.OPS) - {"norm", "glu"}, "host")


def enable(backend="triton,torch"):
    return rocm_accel.enable(anywhere=True, norm=backend, glu=backend, **_OTHERS_OFF)


def host_class(path):
    folder, name = path.split(".")
    return getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)


def norm_of(path, device, dtype=torch.float32, scale=1.0, **options):
    module = host_class(path)(48, **options).to(device, dtype)
    nn.init.normal_(module.weight, std=scale)
    return module


def mlp_of(path, device, **options):
    module_class = host_class(path)
    config = transformers.AutoConfig.for_model(path.partition(".")[0], **options)
    config.hidden_size, config.intermediate_size, config.shared_intermediate_size = 16, 24, 24
    module = module_class(config).to(device)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module


def run(module, x):
    """The output, then the gradients of the input and of each parameter that learns."""
    learning = {name: p for name, p in module.named_parameters() if p.requires_grad}

    def function(x, *parameters):
        return torch.func.functional_call(module, dict(zip(learning, parameters, strict=True)), x)

    torch.manual_seed(3)
    return results_and_gradients(function, [x, *learning.values()])


def assert_as_stock(module, x):
    rocm_accel.disable()
    stock = run(module, x)
    enable()
    ours = run(module, x)
    assert [y.dtype for y in ours] == [y.dtype for y in stock]
    assert_near(ours, stock, 8 * max(torch.finfo(y.dtype).eps for y in stock))
    return ours[0], stock[0]


@pytest.mark.parametrize(
    ("model_type", "count", "mlps"),
    [("llama", 5, 2), ("gemma3_text", 13, 2), ("qwen3", 9, 2), ("phi3", 5, 2)],
)
def test_models_train_and_generate_as_stock(device, routes, model_type, count, mlps):
    model, inputs = build(model_type, device), batch("left", device)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            nn.init.normal_(parameter, 0.5, 0.2)
    exact = logits_and_gradients(copy.deepcopy(model).double(), inputs)
    tokens, _ = generate(model, inputs, max_new_tokens=2)
    enable("triton")
    assert_near(logits_and_gradients(model, inputs), exact, 1e-4)
    assert (routes.calls("norm"), routes.calls("glu")) == ({"triton": count}, {"triton": mlps})
    assert torch.equal(generate(model, inputs, max_new_tokens=2)[0], tokens)


@pytest.mark.parametrize("dtypes", ["half", "fp32 weight", "fp32 input", "two halves"])
@pytest.mark.parametrize(
    "path",
    [
        "llama.LlamaRMSNorm",
        "gemma3.Gemma3RMSNorm",
        "gpt_oss.GptOssRMSNorm",
        "olmo2.Olmo2RMSNorm",
        "t5.T5LayerNorm",
    ],
)
def test_each_class_keeps_its_offset_rounding_and_result_dtype(device, routes, path, dtypes):
    dtype, weight_dtype = {
        "half": (torch.bfloat16, torch.bfloat16),
        "fp32 weight": (torch.float16, torch.float32),
        "fp32 input": (torch.float32, torch.float16),
        "two halves": (torch.float16, torch.bfloat16),
    }[dtypes]
    module = norm_of(path, device, weight_dtype, 1 / 256 if dtypes == "half" else 1, eps=3e-3)
    x = (torch.randn(2, 9, 4, 48, device=device) / 16).to(dtype).transpose(1, 2)
    ours, stock = assert_as_stock(module, x)
    assert (~torch.isclose(ours, stock, rtol=1e-5, atol=0)).float().mean() < 0.01
    assert ours.stride() == stock.stride()
    # Triton's interpreter has no bf16.
    on_torch = device.type == "cpu" and torch.bfloat16 in (dtype, weight_dtype)
    assert routes.calls("norm") == {"torch" if on_torch else "triton": 1}


def test_a_norm_with_no_weight(device, routes):
    assert_as_stock(host_class("llama4.Llama4TextL2Norm")(1e-2), torch.randn(3, 5, 48, device=device))
    assert routes.calls("norm") == {"triton": 1}


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("llama.LlamaMLP", {"mlp_bias": True}),
        ("llama.LlamaMLP", {"hidden_act": "gelu"}),
        ("llama.LlamaMLP", {"hidden_act": "gelu_pytorch_tanh"}),
        ("llama.LlamaMLP", {"hidden_act": "gelu_python"}),
        ("phi3.Phi3MLP", {}),
        ("granitemoeshared.GraniteMoeSharedMLP", {}),
        ("modernbert.ModernBertMLP", {"mlp_dropout": 0.5}),
        ("bitnet.BitNetMLP", {"hidden_act": "silu"}),
        ("lfm2.Lfm2MLP", {"block_auto_adjust_ff_dim": False}),
        ("falcon_h1.FalconH1MLP", {"mlp_multipliers": [1.0, 1.0]}),
    ],
)
def test_gated_mlps_of_each_build(device, routes, path, options):
    module = mlp_of(path, device, **options)
    if "BitNet" in path:
        module.ffn_sub_norm = nn.LayerNorm(24, device=device)
    assert_as_stock(module, torch.randn(2, 5, 16, device=device))
    assert routes.calls("glu") == {"triton": 1}


def test_a_gate_in_the_second_half(device, routes):
    config = transformers.MoonshineConfig(
        hidden_size=16, intermediate_size=24, pad_head_dim_to_multiple_of=None
    )
    module = host_class("moonshine.MoonshineDecoderMLP")(config, "silu").to(device)
    assert_as_stock(module, torch.randn(2, 5, 16, device=device))
    assert routes.calls("glu") == {"triton": 1}


@pytest.mark.parametrize(
    ("path", "options", "reason"),
    [
        (
            "falcon_h1.FalconH1MLP",
            {"mlp_multipliers": [0.5, 2.0]},
            "FalconH1MLP is no gated MLP that we know",
        ),
        (
            "llama.LlamaMLP",
            {"hidden_act": "relu2"},
            "LlamaMLP has an activation, ReLUSquaredActivation, that",
        ),
        ("llama.LlamaMLP", {"hidden_act": "gelu_10"}, "ClippedGELUActivation, that is neither SiLU nor GELU"),
        ("llama.LlamaMLP", {"hidden_act": "quick_gelu"}, "QuickGELUActivation, that is neither"),
    ],
)
def test_other_mlps_stay_with_the_host_and_are_named(device, routes, path, options, reason):
    module, x = mlp_of(path, device, **options), torch.randn(2, 5, 16, device=device)
    assert torch.equal(*assert_as_stock(module, x))
    assert routes.calls("glu") == {"host": 1}
    assert reason in routes.reasons("glu")


def test_dropout_after_an_mlp_drops_stock_s_elements_and_follows_its_settings(device, routes):
    module, x = mlp_of("seed_oss.SeedOssMLP", device), torch.randn(2, 50, 16, device=device)
    for rate, is_training in ((0.5, True), (1e-4, True), (0.2, True), (0.2, False), (0.0, True), (0.5, True)):
        module.train(is_training).residual_dropout = rate
        ours, stock = assert_as_stock(module, x)
        assert torch.equal(ours == 0, stock == 0)
        assert float((ours == 0).float().mean()) == pytest.approx(rate * is_training, abs=0.05)
    assert routes.calls("glu") == {"triton": 6}


def test_other_norms_stay_with_the_host_and_are_named(device, routes):
    x = torch.randn(2, 5, 48, device=device)
    assert torch.equal(*assert_as_stock(norm_of("cohere.CohereLayerNorm", device), x))
    with pytest.raises(TypeError, match="positional arguments"):
        norm_of("llama.LlamaRMSNorm", device)(x, x)
    assert routes.calls("norm") == {"host": 2}
    assert "CohereLayerNorm computes no RMSNorm that we know" in routes.reasons("norm")
    assert "LlamaRMSNorm takes more than its hidden states" in routes.reasons("norm")


def test_a_norm_is_probed_again_only_once_it_changes(device, routes, monkeypatch):
    probes, probe = [], norms.recognise
    monkeypatch.setattr(norms, "recognise", lambda *arguments: probes.append(1) or probe(*arguments))
    module, x = norm_of("gemma3.Gemma3RMSNorm", device), torch.randn(2, 5, 48, device=device)
    stock = type(module).forward
    enable()
    for length in (5, 3, 4):
        module(x[:, :length])
    assert len(probes) == 1
    module.eps = 0.5
    assert_near([module(x).detach()], [stock(module, x).detach()], 1e-6)
    assert (len(probes), routes.calls("norm")) == (2, {"triton": 4})

    with monkeypatch.context() as patch:
        patch.setattr(type(module), "_norm", lambda self, x: 2 * x)
        assert torch.equal(module(x), stock(module, x))
    torch.nn.utils.parametrize.register_parametrization(module, "weight", nn.Tanh())
    assert torch.equal(module(x), stock(module, x))
    assert routes.calls("norm") == {"triton": 4, "host": 2}
    assert "is parametrized" in routes.reasons("norm")


def test_an_mlps_layers_and_their_hooks_run_once_and_a_hooked_activation_runs_too(device, routes):
    module, x, seen = mlp_of("llama.LlamaMLP", device), torch.randn(2, 5, 16, device=device), []
    enable()
    expected = module(x)
    for name in ("gate_proj", "up_proj", "down_proj"):
        getattr(module, name).register_forward_hook(lambda *_, name=name: seen.append(name))
    module(x)
    assert (seen, routes.calls("glu")) == (["gate_proj", "up_proj", "down_proj"], {"triton": 2})

    with module.act_fn.register_forward_hook(lambda _, args, out: 2 * out):
        assert_near([module(x).detach()], [2 * expected.detach()], 1e-5)
    assert "has a hook" in routes.reasons("glu")
    module(x)
    module.act_fn = nn.ReLU()
    assert torch.equal(module(x), module.down_proj(module.gate_proj(x).relu() * module.up_proj(x)))
    assert routes.calls("glu") == {"triton": 3, "host": 2}


def test_projections_that_no_kernel_takes_are_finished_as_the_host_would(device, routes):
    module, seen = mlp_of("llama.LlamaMLP", device), []
    module.up_proj.register_forward_hook(lambda _, args, out: seen.append(1) or out[..., :1])
    assert torch.equal(*assert_as_stock(module, torch.randn(2, 5, 16, device=device)))
    assert (len(seen), routes.calls("glu")) == (2, {"host": 1})
    assert "LlamaMLP cannot be routed: its projections differ in shape" in routes.reasons("glu")


def test_a_replica_of_data_parallel_is_not_probed_at_every_step(device, routes):
    module, x = norm_of("llama.LlamaRMSNorm", device), torch.randn(3, 48, device=device)
    replica = module._replicate_for_data_parallel()
    replica.weight = module.weight.clone()
    expected = module(x)
    enable()
    assert torch.equal(replica(x), expected)
    assert "use DistributedDataParallel" in routes.reasons("norm")


def test_lora_with_dropout_on_the_projections(device, routes):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    targets = ["gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=2, lora_dropout=0.3, target_modules=targets, init_lora_weights=False)
    module = peft.inject_adapter_in_model(config, mlp_of("llama.LlamaMLP", device))
    assert_as_stock(module, torch.randn(2, 5, 16, device=device))
    assert routes.calls("glu") == {"triton": 1}


def test_autocast_with_checkpointing_and_the_first_call_in_inference_mode(device, routes):
    model, inputs = build("llama", device).train(), batch("plain", device)
    exact = logits_and_gradients(copy.deepcopy(model).double(), inputs)
    model.gradient_checkpointing_enable()
    model.forward = torch.autocast(device.type, torch.float16)(model.forward)
    stock = logits_and_gradients(model, inputs)
    enable()
    with torch.inference_mode():
        model(**inputs)
    assert_as_accurate(logits_and_gradients(model, inputs), stock, exact)
    assert routes.backends("norm") == routes.backends("glu") == {"triton"}


def test_modules_keep_their_signature_pickle_and_can_be_freed(device, routes):
    stock = modeling_llama.LlamaRMSNorm.forward, modeling_llama.LlamaMLP.forward
    modules = [norm_of("llama.LlamaRMSNorm", device), mlp_of("gemma.GemmaMLP", device)]
    enable()
    assert inspect.signature(modeling_llama.LlamaRMSNorm.forward) == inspect.signature(stock[0])
    inputs = [torch.randn(3, 48, device=device), torch.randn(3, 16, device=device)]
    modules[0](hidden_states=inputs[0]).sum().backward()
    modules[1](x=inputs[1]).sum().backward()
    assert routes.calls("norm") == routes.calls("glu") == {"triton": 1}
    assert b"rocm_accel" not in pickle.dumps(modules)
    references = [weakref.ref(x) for x in (*modules, *inputs, modules[0].weight)]
    del modules, inputs
    gc.collect()
    assert not any(reference() is not None for reference in references)
    rocm_accel.disable()
    assert (modeling_llama.LlamaRMSNorm.forward, modeling_llama.LlamaMLP.forward) == stock


@pytest.mark.once
@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_gets_the_hosts_own_graph(device, routes, recorder):
    model = build("gemma3_text", device)
    block = nn.Sequential(model.model.norm, model.model.layers[0].mlp)
    compiled, x = (
        torch.compile(block, backend=recorder.backend, fullgraph=True),
        torch.randn(3, 64, device=device),
    )
    compiled(x)
    torch.compiler.reset()
    enable()
    compiled(x)
    stock, ours = (
        [node.target for node in graph.graph.nodes if node.op == "call_function"]
        for graph in recorder.forward
    )
    assert ours == stock
    assert "torch.compile traced" in routes.reasons("norm")
    assert "torch.compile traced" in routes.reasons("glu")


@pytest.mark.skipif(not IS_V5, reason="Liger needs transformers 5")
@pytest.mark.parametrize("liger_first", [True, False])
def test_ligers_classes_are_left_alone_and_named(device, routes, monkeypatch, liger_first):
    liger = pytest.importorskip("liger_kernel.transformers", exc_type=ImportError)
    if device.type == "cpu":
        # Its kernels do not run in Triton's interpreter.
        monkeypatch.setattr(
            "liger_kernel.ops.LigerSiLUMulFunction.apply", lambda gate, up, *_: nn.functional.silu(gate) * up
        )
        monkeypatch.setattr(
            "liger_kernel.ops.LigerRMSNormFunction.apply",
            lambda x, weight, eps, *_: nn.functional.rms_norm(x, weight.shape, weight, eps),
        )
    earlier, tokens = build("llama", device, num_hidden_layers=1), torch.arange(3, device=device)[None]
    stock = earlier(tokens).logits.detach()
    if not liger_first:
        enable()
    for name in ("LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    liger.apply_liger_kernel_to_llama(rope=False, fused_linear_cross_entropy=False)
    notes = "\n".join(enable().to_dict()["hosts"]["transformers"]["notes"])
    assert "modeling_llama.LlamaRMSNorm is owned by liger_kernel" in notes
    assert "modeling_llama.LlamaMLP is owned by liger_kernel" in notes
    model = build("llama", device, num_hidden_layers=1)
    # Trainer has Liger replace the forward of each module of a model that is built already.
    liger.apply_liger_kernel_to_llama(rope=False, fused_linear_cross_entropy=False, model=earlier)
    for patched in (model, earlier):
        assert_near([patched(tokens).logits.detach()], [stock], 1e-4)
    assert routes.calls("norm") == routes.calls("glu") == {}


@pytest.mark.skipif(not IS_V5, reason="4.57 loads Hub kernels only when asked")
def test_the_hubs_kernels_do_not_displace_ours(monkeypatch):
    kernelize = pytest.importorskip("kernels._internals.layer.kernelize")
    offered = []
    monkeypatch.setattr(
        kernelize, "kernelize_layer", lambda module, **_: offered.append(type(module).__name__)
    )
    model = build("llama")

    def offers():
        offered.clear()
        model.set_use_kernels(True)
        return {"LlamaRMSNorm", "SiLUActivation"} & set(offered)

    enable()
    assert offers() == set()
    rocm_accel.enable(anywhere=True, norm="host")
    assert offers() == {"LlamaRMSNorm"}
    rocm_accel.disable()
    assert offers() == {"LlamaRMSNorm", "SiLUActivation"}

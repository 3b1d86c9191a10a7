import copy

import pytest
import torch
import transformers

import rocm_accel
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from tests.adapters.transformers.models import IS_V5, batch, build, generate, logits_and_gradients
from tests.support import assert_as_accurate, assert_near, results_and_gradients

pytestmark = pytest.mark.skipif(not IS_V5, reason="the registry of expert functions came with version 5")
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 1}


def enable(backend="torch", **options):
    rocm_accel.enable(anywhere=True, experts=backend, rope="host", attention="host", **options)


def experts_of(model_type, device, dtype=torch.float32, **changes):
    model = build(model_type, device, dtype, **{**(QWEN if model_type == "qwen3_moe" else {}), **changes})
    return model.model.layers[0].mlp.experts


def step(module, index, is_routed, dtype=None):
    """The output and every gradient. As under expert parallelism, slots that are not routed weigh nothing."""
    module, generator = copy.deepcopy(module).to(dtype), torch.Generator().manual_seed(3)
    x, weights = (
        torch.randn(len(index), 64, generator=generator),
        torch.rand(index.shape, generator=generator),
    )
    inputs = [tensor.half().to(module.down_proj) for tensor in (x, weights)]
    parameters = dict(module.named_parameters())

    def function(x, weights, *values):
        arguments = x, index, weights * is_routed
        return torch.func.functional_call(module, dict(zip(parameters, values, strict=True)), arguments)

    return results_and_gradients(function, [*inputs, *parameters.values()])


@pytest.mark.parametrize(("model_type", "backend"), [("qwen3_moe", "torch"), ("gpt_oss", "triton")])
def test_a_model_trains_as_it_does_in_stock(device, routes, model_type, backend):
    model = build(model_type, device, **(QWEN if model_type == "qwen3_moe" else {"swiglu_limit": 1.0}))
    stock = logits_and_gradients(model, batch("left", device))
    enable(backend)
    assert_near(logits_and_gradients(model, batch("left", device)), stock, 1e-4)
    assert routes.calls("experts") == {backend: model.config.num_hidden_layers}


@pytest.mark.parametrize("implementation", [None, "grouped_mm", "batched_mm"])
def test_generation_with_each_of_the_hosts_functions(device, routes, implementation):
    model = build("qwen3_moe", device, **QWEN)
    if implementation:
        model.set_experts_implementation(implementation)
    tokens, logits = generate(model, batch("plain", device))
    enable()
    our_tokens, our_logits = generate(model, batch("plain", device))
    assert torch.equal(our_tokens, tokens)
    assert_near([our_logits], [logits], 1e-4)
    assert routes.calls("experts") == {"torch": 6}


@pytest.mark.parametrize("by_config", [True, False])
def test_the_routers_loss_is_added_once(device, routes, by_config):
    model = build("qwen3_moe", device, router_aux_loss_coef=0.5, output_router_logits=by_config, **QWEN)
    tokens, options = batch("plain", device)["input_ids"], {} if by_config else {"output_router_logits": True}

    def losses():
        output = model(tokens, labels=tokens, **options)
        return [output.loss, output.aux_loss, *torch.autograd.grad(output.loss, list(model.parameters()))]

    stock = losses()
    enable()
    assert_near([x.detach() for x in losses()], [x.detach() for x in stock], 1e-5)
    assert routes.calls("experts") == {"torch": 1}


def test_sentinels_of_expert_parallelism_in_half_precision(device, routes):
    module = experts_of("qwen3_moe", device, torch.float16)
    module._is_expert_parallel = True
    index, is_routed = (
        torch.rand(20, 4, device=device).topk(2).indices,
        torch.rand(20, 2, device=device) < 0.5,
    )
    module.config._experts_implementation = "eager"
    host, exact = step(module, index, is_routed), step(module, index, is_routed, torch.float64)
    module.config._experts_implementation = "grouped_mm"
    enable("triton")
    assert_as_accurate(step(module, index.where(is_routed, 4), is_routed), host, exact)
    assert routes.calls("experts") == {"triton": 1}


@pytest.mark.parametrize(
    ("x_dtype", "dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_autocast_leaves_the_products_in_the_weights_dtype(device, routes, x_dtype, dtype):
    module = experts_of("qwen3_moe", device, dtype)
    x, weights = torch.randn(9, 64, device=device, dtype=x_dtype), torch.rand(9, 2, device=device)
    index = torch.rand(9, 4, device=device).topk(2).indices
    enable()
    expected = module(x.to(dtype), index, weights).to(x_dtype)
    with torch.autocast(device.type, torch.bfloat16):
        out = module(x, top_k_index=index, top_k_weights=weights)
    assert out.dtype == x_dtype
    assert torch.equal(out, expected)
    assert routes.calls("experts") == {"torch": 2}


@pytest.mark.parametrize("width", [96, 704])
def test_a_broken_back_end_leaves_the_checkpoint_as_it_was(
    device, routes, unvetted, monkeypatch, tmp_path, width
):
    model = build("qwen3_moe", device, **{**QWEN, "moe_intermediate_size": width})
    before, stock = copy.deepcopy(model.state_dict()), logits_and_gradients(model, batch("plain", device))
    monkeypatch.setattr(ExpertsBackend, "matmul", lambda *args, **kwargs: 1 / 0)
    enable()
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert_near(logits_and_gradients(model, batch("plain", device)), stock, 1e-5)
    assert routes.calls("experts") == {"host": 1}
    rocm_accel.disable()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(loaded.state_dict(), before, rtol=0, atol=0)


def test_lora_on_the_experts_weights(device, routes):
    import peft

    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(build("qwen3_moe", device, **QWEN), config)
    stock = logits_and_gradients(model, batch("plain", device))
    enable()
    assert_near(logits_and_gradients(model, batch("plain", device)), stock, 1e-4)
    assert routes.calls("experts") == {"torch": 1}


def test_a_compiled_model_is_one_graph(device, routes, recorder, fresh_compiler):
    model = build("qwen3_moe", device, **QWEN)
    stock = logits_and_gradients(model, batch("plain", device))
    enable()
    compiled = torch.compile(model, backend=recorder.backend, fullgraph=True)
    assert_near(logits_and_gradients(compiled, batch("plain", device)), stock, 1e-4)
    assert recorder.count("experts_up") == recorder.count("experts_down") == 1
    assert routes.calls("experts") == {"torch": 1}


@pytest.mark.parametrize(("implementation", "backend"), [("batched_mm", "aiter-triton"), ("own", "torch")])
def test_compiled_experts_that_stay_with_the_host_are_one_graph(
    device, routes, fresh_compiler, monkeypatch, implementation, backend
):
    from transformers.integrations import moe

    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "own", moe.batched_mm_experts_forward)
    module = experts_of("qwen3_moe", device)
    module.config._experts_implementation = implementation
    inputs = (
        torch.randn(3, 64, device=device),
        torch.ones(3, 1, device=device).long(),
        torch.rand(3, 1, device=device),
    )
    stock = module(*inputs)
    enable(backend)
    assert torch.equal(torch.compile(module, backend="eager", fullgraph=True)(*inputs), stock)
    assert routes.calls("experts") == {"host": 1}


def test_disable_restores_the_registry():
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

    def state():
        return (
            dict(ALL_EXPERTS_FUNCTIONS._local_mapping),
            dict(ALL_EXPERTS_FUNCTIONS),
            ExpertsInterface.get_interface,
        )

    before = state()
    enable()
    assert state() != before
    rocm_accel.disable()
    assert state() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda m: vars(m).update(has_post_expert_norm=True, _apply_post_expert_norm=lambda y, _: -y),
            "normalises",
        ),
        (
            lambda m: vars(m).update(
                down_proj=m.down_proj.data.as_subclass(type("Packed", (torch.Tensor,), {}))
            ),
            "Packed",
        ),
    ],
)
def test_experts_that_stay_with_the_host_are_named(device, routes, change, cause):
    module = experts_of("qwen3_moe", device)
    inputs = (
        torch.randn(3, 64, device=device),
        torch.ones(3, 1, device=device).long(),
        torch.rand(3, 1, device=device),
    )
    change(module)
    stock = module(*inputs)
    enable()
    assert torch.equal(module(*inputs), stock)
    assert routes.calls("experts") == {"host": 1}
    assert routes.reasons("experts").startswith("Qwen3MoeExperts: ")
    assert cause in routes.reasons("experts")
    rocm_accel.enable(strict=True)
    if not torch.version.hip:
        assert torch.equal(module(*inputs), stock), "a device that is not routed is the host's by design"
    rocm_accel.enable(anywhere=True, strict=True)
    with pytest.raises(RuntimeError, match=cause):
        module(*inputs)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_patched_helper_of_the_host_s_runs_until_it_is_undone(device, routes, fresh_compiler, is_compiled):
    from transformers.integrations import moe

    def outputs(function):
        results = [function(*inputs)]
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(moe, "_batched_linear", lambda *args, **kwargs: 2 * linear(*args, **kwargs))
            results.append(function(*inputs))
        return [*results, function(*inputs)]

    module, linear = experts_of("qwen3_moe", device).requires_grad_(False), moe._batched_linear
    module.config._experts_implementation = "batched_mm"
    inputs = [x.to(device) for x in (torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2))]
    stock = outputs(module)
    enable()
    ours = torch.compile(module, backend="eager", fullgraph=True) if is_compiled else module
    assert_near(outputs(ours), stock, 1e-5)
    assert routes.calls("experts") == {"torch": 2, "host": 1}
    assert "the experts function is not the stock one" in routes.reasons("experts")

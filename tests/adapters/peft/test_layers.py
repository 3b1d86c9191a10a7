import copy
import io

import pytest
import torch
from torch import nn

import rocm_accel
from tests.adapters.peft.support import BACKEND, LAYERS, adapted, compare, peft, step
from tests.adapters.transformers.models import batch, build
from tests.support import Products, assert_as_accurate, assert_near, results_and_gradients, run_python


def first_layer(model):
    return model.base_model.model.model.layers[0].mlp.up_proj


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_dropout": 0.3},
        {"use_rslora": True, "lora_alpha": 3},
        {"bias": "all"},
        {"lora_bias": True, "init_lora_weights": True},
        {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"up_proj": 20}},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_reentrant", [None, False, True])
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_a_model_trains_as_in_peft(device, options, is_reentrant):
    model = adapted(device, **options)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.1)
    if is_reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        model.enable_input_require_grads()
    routes = compare(lambda: step(model))
    assert routes.calls("lora") == {"torch": LAYERS * (1 if is_reentrant is None else 2)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["fp32 adapters", "autocast", "fp32 under autocast", "16 bits"])
def test_a_layer_in_16_bits_is_as_accurate_as_peft_s(device, routes, dtype, form):
    base = nn.Sequential(nn.Linear(96, 80)).to(device, torch.float32 if form.startswith("fp32 u") else dtype)
    options = peft.LoraConfig(target_modules=["0"], init_lora_weights=False, lora_alpha=11)
    model = peft.get_peft_model(base, options, autocast_adapter_dtype=form != "16 bits")
    names, weights = zip(*[item for item in model.named_parameters() if "lora" in item[0]], strict=True)
    inputs = [torch.randn(4, 30, 96).to(base[0].weight), *weights]

    def run(model, wide=None):
        def call(x, *weights):
            with torch.autocast(device.type, dtype, enabled="autocast" in form and not wide):
                return torch.func.functional_call(model, dict(zip(names, weights, strict=True)), x)

        return results_and_gradients(call, inputs, wide)

    exact, stock = run(copy.deepcopy(model).double(), torch.float64), run(model)
    rocm_accel.enable(anywhere=True)
    assert_as_accurate(run(model), stock, exact)
    assert routes.calls("lora") == {BACKEND: 1}


@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_in_16_bits_draws_peft_s_numbers(device, autocast):
    layer = first_layer(adapted(device, torch.bfloat16, lora_dropout=0.5, lora_alpha=200))
    x = torch.randn(5, 40, 64, device=device).bfloat16()

    def work():
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return results_and_gradients(layer, [x])

    assert compare(work, 2e-2).calls("lora") == {BACKEND: 1}


def test_disabled_merged_and_switched_adapters(device):
    def work():
        model, found = adapted(device), []
        model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
        found += step(model)
        with model.disable_adapter():
            found += step(model)
        model.merge_adapter()
        found += step(model)
        # This also unmerges.
        with model.disable_adapter():
            found += step(model)
        model.set_adapter("other")
        found += step(model)
        model.base_model.set_adapter(["default", "other"])
        first_layer(model).scale_layer(0.5)
        return found + step(model)

    routes = compare(work, 1e-4)
    assert routes.calls("lora") == {"torch": LAYERS + 2 + LAYERS - 2, "host": 4 * LAYERS}
    for reason in ("adapters disabled", "is merged", "no active adapter", "several active adapters"):
        assert reason in routes.reasons("lora")


def test_what_is_not_plain_lora_stays_peft_s_also_under_strict():
    dora, mixed = adapted(use_dora=True), adapted().eval()
    others = adapted(target_modules=["embed_tokens"]), adapted(base=build("gpt2"), target_modules=["c_fc"])
    names = ["default", "__base__", "default"]
    routes = compare(
        lambda: [*step(dora), *step(mixed, adapter_names=names), *step(others[0]), *step(others[1])],
        strict=True,
    )
    assert routes.backends("lora") == {"host"}
    for reason in ("DoraLinearVariant", "mixed adapters", "Embedding is no linear", "adapts a Conv1D"):
        assert reason in routes.reasons("lora")


def test_a_frozen_a_stays_peft_s_which_then_keeps_no_input():
    first_layer(model := adapted()).lora_A.requires_grad_(False)
    routes = compare(lambda: step(model))
    assert routes.calls("lora") == {"torch": LAYERS - 1, "host": 1}
    assert "LoRA-FA" in routes.reasons("lora")


def _doubling(module, inputs, output):
    return 2 * output


class _Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def _with_own_class(part):
    part.__class__ = _Doubling


CHANGES = {
    "a hook on A": lambda layer: layer.lora_A.default.register_forward_hook(_doubling),
    "a hook on B": lambda layer: layer.lora_B.default.register_forward_hook(_doubling),
    "a hook on dropout": lambda layer: layer.lora_dropout.default.register_forward_hook(_doubling),
    "a hook on the base": lambda layer: layer.base_layer.register_forward_pre_hook(lambda _, x: x[0] * 2),
    "a forward": lambda layer: setattr(layer.lora_B.default, "forward", lambda x: x.repeat(1, 1, 4)),
    "a class": lambda layer: _with_own_class(layer.lora_A.default),
    "a base's class": lambda layer: _with_own_class(layer.base_layer),
    "a dropout": lambda layer: layer.lora_dropout.update({"default": nn.Tanh()}),
    "a cast": lambda layer: setattr(layer, "_cast_input_dtype", lambda x, dtype: 2 * x),
    "a parametrisation": lambda layer: nn.utils.parametrizations.weight_norm(layer.lora_A.default),
    "a learned scale": lambda layer: layer.scaling.update(default=torch.tensor(0.3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_is_changed_after_its_first_call_goes_to_peft(change):
    def work():
        step(model := adapted())
        CHANGES[change](first_layer(model))
        return step(model)

    assert compare(work).calls("lora") == {"torch": 2 * LAYERS - 1, "host": 1}


def test_a_replaced_helper_or_function_is_seen(monkeypatch):
    model = adapted()
    compare(lambda: step(model))
    linear = torch.nn.functional.linear
    for owner, name, value in (
        (peft.tuners.lora.Linear, "_cast_input_dtype", lambda self, x, dtype: 2 * x),
        (torch.nn.functional, "linear", lambda *args: linear(*args).tanh()),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert compare(lambda: step(model)).backends("lora") == {"host"}


def test_a_hook_that_is_gone_by_the_backward_pass_does_not_change_the_recomputation():
    model = adapted()
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def work():
        model.zero_grad()
        with first_layer(model).lora_A.default.register_forward_hook(lambda *_: None):
            logits = model(**batch("plain"), use_cache=False).logits
        logits.square().mean().backward()
        return [x.grad for x in model.parameters() if x.requires_grad]

    assert compare(work).calls("lora")["host"] == 2


def test_a_base_that_accelerate_has_placed_is_routed():
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.attach_align_device_hook(base := build("llama"), execution_device="cpu")
    model = adapted(base=base)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            hooks.add_hook_to_module(layer.base_layer, hooks.AlignDevicesHook("cpu"))
    assert compare(lambda: step(model)).calls("lora") == {"torch": LAYERS}


def test_a_checkpointed_layer_does_not_compute_its_last_projection_again():
    model, costs = adapted(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def work():
        with Products() as counter:
            found = step(model)
        costs.append(counter.flops)
        return found

    compare(work)
    assert costs[0] - costs[1] == 2 * (2 * batch("plain")["input_ids"].numel() * 32 * 64)


def test_what_is_saved_holds_no_trace(tmp_path):
    def saved(folder):
        step(model := adapted())
        model.save_pretrained(tmp_path / folder)
        torch.save(model, whole := io.BytesIO())
        assert b"rocm_accel" not in whole.getvalue()
        return {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()}

    stock = saved("stock")
    rocm_accel.enable(anywhere=True, rope="torch", low_memory=True)
    assert saved("ours") == stock


def test_the_switches(monkeypatch, routes):
    model, forward = adapted(), peft.tuners.lora.Linear.forward
    for settings in ({"lora": "host"}, {"hosts": "transformers"}):
        rocm_accel.enable(**settings)
        assert peft.tuners.lora.Linear.forward is forward
    rocm_accel.enable("peft")
    stock = step(model)
    assert "is not an AMD GPU" in routes.reasons("lora")
    monkeypatch.setattr(peft, "__version__", "0.9.0")
    rocm_accel.disable()
    assert rocm_accel.enable(anywhere=True).to_dict()["hosts"]["peft"]["state"] == "unsupported"
    assert_near(step(model), stock, 1e-5)
    assert routes.backends("lora") == {"host"}


def test_a_compiled_model_has_no_graph_break():
    model = adapted()
    layer, x = torch.compile(first_layer(model), fullgraph=True, backend="aot_eager"), torch.randn(4, 64)
    assert "torch.compile traced" in compare(lambda: results_and_gradients(layer, [x])).reasons("lora")


@pytest.mark.once
def test_peft_may_be_imported_after_enable():
    run_python("""
        import rocm_accel
        rocm_accel.enable(anywhere=True)
        import peft, torch
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4))
        peft.get_peft_model(layers, peft.LoraConfig(target_modules=["0"]))(torch.ones(2, 4))
        (route,) = rocm_accel.report().to_dict()["routes"]
        assert (route["host"], route["op"], route["backend"]) == ("peft", "lora", "torch"), route
    """)

"""Awkward uses of a whole model, with every op routed at once."""

import contextlib

import peft
import pytest
import torch
from torch.overrides import TorchFunctionMode

import rocm_accel
from rocm_accel import registry
from tests.adapters.transformers import models
from tests.adapters.transformers.hybrids import SIZES, has_functions
from tests.adapters.transformers.models import IS_V5, batch
from tests.support import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")
#: Each model comes with the ops that it has no use for.
MODELS = {"llama": {"experts", "conv"}}
if IS_V5:
    MODELS["gpt_oss"] = {"glu", "conv"}
if has_functions():
    MODELS["qwen3_5_text"] = {"experts"}


def build(model_type, **options):
    adapters = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = models.build(model_type, **options | SIZES.get(model_type, {}))
    return peft.inject_adapter_in_model(adapters, model).requires_grad_()


def on():
    rocm_accel.enable(anywhere=True, **dict.fromkeys(registry.OPS, "torch"))


def step(model, around_forward=contextlib.nullcontext, between=lambda: None):
    inputs = batch("left")
    model.zero_grad()
    with around_forward():
        loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    between()
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters())]


def checkpointed(model_type):
    model = build(model_type).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def routed(routes):
    return {op for op in registry.OPS if "torch" in routes.backends(op)}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_switch_between_the_passes(routes, model_type):
    stock = step(checkpointed(model_type))
    assert_near(step(checkpointed(model_type), between=on), stock, 1e-4)
    assert not routed(routes)
    assert_near(step(checkpointed(model_type), between=rocm_accel.disable), stock, 1e-4)
    assert routed(routes) == set(registry.OPS) - MODELS[model_type]


@contextlib.contextmanager
def hooked(modules, hook, before=False):
    handles = [(m.register_forward_pre_hook if before else m.register_forward_hook)(hook) for m in modules]
    yield
    for handle in handles:
        handle.remove()


@pytest.mark.parametrize("model_type", MODELS)
def test_hooks_that_are_gone_by_the_backward(routes, model_type):
    def run():
        model = checkpointed(model_type)
        step(model)
        return step(model, lambda: hooked(model.modules(), lambda *_: None))

    stock = run()
    on()
    assert_near(run(), stock, 1e-4)
    assert {"norm", "attention"} <= routed(routes)


def edit_output(module, args, out):
    if torch.is_tensor(out := out[0] if isinstance(out, tuple) else out):
        out.mul_(1.25)


def edit_input(module, args):
    if args and args[0].is_floating_point():
        args[0].mul_(1.25)


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("hook", [edit_input, edit_output])
def test_each_edit_in_place_that_stock_allows(routes, model_type, hook):
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model = build(model_type, **{} if model_type in SIZES else one_layer)

    def run(module):
        with hooked([module], hook, before=hook is edit_input), contextlib.suppress(RuntimeError):
            return step(model)

    stock = {name: run(module) for name, module in model.named_modules()}
    allowed = [name for name, results in stock.items() if results]
    assert len(allowed) >= 5
    on()
    model.set_attn_implementation("rocm_accel")
    ours = {name: run(model.get_submodule(name)) for name in allowed}
    assert [name for name in allowed if not ours[name]] == []
    for name in allowed:
        assert_near(ours[name], stock[name], 1e-4)
    assert routed(routes) == set(registry.OPS) - MODELS[model_type]


class Redefining(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_redefined = getattr(func, "__name__", "") in ("rsqrt", "silu", "sigmoid", "cross_entropy")
        return result * 1.25 if is_redefined else result


@pytest.mark.parametrize("model_type", MODELS)
def test_a_mode_that_redefines_torch_s_functions(routes, model_type):
    model = build(model_type)
    stock = step(model, Redefining)
    on()
    step(model)
    routes.reset()
    assert_near(step(model, Redefining), stock, 1e-4)
    assert not routed(routes) & {"norm", "glu", "loss"}

"""accelerate's hooks and mixed precision lose no op, whether they come before or after ``enable()``."""

import copy
import gc
import pickle
import types
import weakref

import pytest
import torch
from accelerate import Accelerator, dispatch_model
from accelerate.hooks import remove_hook_from_module
from accelerate.state import AcceleratorState

import rocm_accel
from tests.adapters.transformers.loss.support import labelled, loss_and_gradients
from tests.adapters.transformers.models import build
from tests.support import assert_near


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


def hooked(model):
    return dispatch_model(model, {"": "cpu"}, force_hooks=True)


def unhooked(model):
    return remove_hook_from_module(hooked(model), recurse=True)


def prepared(model):
    return Accelerator(cpu=True, mixed_precision="bf16").prepare(model)


def unwrapped(model):
    return Accelerator(cpu=True, mixed_precision="bf16").unwrap_model(
        prepared(model), keep_fp32_wrapper=False
    )


def enable(**options):
    rocm_accel.enable(anywhere=True, rope="torch", norm="torch", glu="torch", loss="torch", **options)


@pytest.mark.parametrize("when", ["before", "after", "between"])
@pytest.mark.parametrize("wrap", [hooked, unhooked, prepared, unwrapped])
def test_no_op_is_lost(routes, wrap, when):
    stock = loss_and_gradients(wrap(build("llama")), labelled())
    if when != "before":
        enable()
    model = wrap(build("llama"))
    if when == "between":
        rocm_accel.disable()
    enable()
    assert_near(loss_and_gradients(model, labelled()), stock, 5e-2 if wrap is prepared else 1e-5)
    assert routes.calls("norm") == {"torch": 5}
    assert routes.calls("glu") == routes.calls("rope") == routes.calls("attention") == {"torch": 2}
    assert routes.calls("loss") == {"host" if wrap is hooked else "torch": 1}
    assert ("accelerate's device_map hooks its head" in routes.reasons("loss")) == (wrap is hooked)


@pytest.mark.parametrize("wrap", [hooked, unwrapped])
def test_a_copy_is_routed_too(routes, wrap):
    enable()
    copy.deepcopy(wrap(build("llama")))(**labelled())
    assert routes.calls("norm") == {"torch": 5}
    assert sum(routes.calls("loss").values()) == 1


def test_an_unwrapped_model_runs_stock_s_function_and_can_be_unpadded_and_pickled(routes):
    """accelerate strips transformers' own decorators too, and we do not put those back."""
    stock = unwrapped(build("llama")).forward.__func__
    enable(unpad=True)
    model = unwrapped(build("llama"))
    loss_and_gradients(model, labelled())
    assert (routes.calls("unpad"), routes.calls("loss")) == ({"packed": 1}, {"torch": 1})
    assert b"rocm_accel" not in pickle.dumps(model)
    rocm_accel.disable()
    assert model.forward.__func__ is stock


def test_disable_gives_the_instances_their_functions_back_and_we_keep_no_model_alive():
    model = prepared(hooked(build("llama")))
    before = model._old_forward, model.model.norm._old_forward
    enable()
    assert model.model.norm._old_forward != before[1]
    rocm_accel.disable()
    assert (model._old_forward, model.model.norm._old_forward) == before
    model = hooked(build("llama"))
    enable()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_layer_with_a_forward_of_somebody_else_s_keeps_it_and_is_noted(routes):
    norm = build("llama").model.norm
    norm.forward = types.MethodType(lambda self, x: 2 * x, norm)
    enable()
    assert torch.equal(norm(torch.ones(64)), torch.full((64,), 2.0))
    del norm.forward
    notes = rocm_accel.report().to_dict()["hosts"]["transformers"]["notes"]
    assert "the forward of a LlamaRMSNorm is owned by tests, and left alone" in notes


def test_looking_for_wrapped_models_keeps_nothing_alive():
    """Megatron and others switch the collector off."""
    tensor = torch.ones(3)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        rocm_accel.enable(anywhere=True)
        del tensor
        assert alive() is None
    finally:
        gc.enable()

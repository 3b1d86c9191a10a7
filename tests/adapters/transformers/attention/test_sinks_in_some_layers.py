"""MiMo has gpt-oss's sinks in its windowed layers, and none in the others."""

import pytest
import torch

import rocm_accel
from tests.adapters.transformers.models import MIMO, batch, build, generate, logits_and_gradients
from tests.support import assert_near, routes_when_compiled

pytest.importorskip("transformers.models.mimo_v2_flash")
NEEDS_TRITON = "padding and no sinks, which in eager attention needs the triton back end"


def compare(work, device):
    stock = work(build("mimo_v2_flash", device, **MIMO))
    rocm_accel.enable(anywhere=True, attention="torch", rope="torch")
    assert_near(work(build("mimo_v2_flash", device, **MIMO)), stock, 1e-4)


@pytest.mark.parametrize("form", ["plain", "packed"])
def test_both_kinds_of_layer_are_routed(device, routes, form):
    compare(lambda model: logits_and_gradients(model, batch(form, device)), device)
    assert routes.calls("attention") == {"torch": 2}


def test_generation(device, routes):
    masks = []

    def work(model):
        model.register_forward_pre_hook(
            lambda _, args, kwargs: masks.append(kwargs.get("attention_mask")), with_kwargs=True
        )
        return generate(model, batch("plain", device))[1:]

    compare(work, device)
    # Older releases pass a padding mask even without padding. That leaves one layer to the host.
    assert routes.calls("attention") == ({"torch": 12} if masks[0] is None else {"torch": 6, "host": 6})


def test_padding_that_sees_no_key_keeps_a_layer_without_sinks_from_other_back_ends(device, routes):
    compare(lambda model: logits_and_gradients(model, batch("left", device)), device)
    assert routes.calls("attention") == {"torch": 1, "host": 1}
    assert NEEDS_TRITON in routes.reasons("attention")


@routes_when_compiled
def test_so_it_does_when_compiled(device, routes, fresh_compiler):
    def work(model):
        return logits_and_gradients(torch.compile(model, backend="aot_eager"), batch("left", device))

    compare(work, device)
    assert routes.calls("attention")["torch"] == 1
    assert NEEDS_TRITON in routes.reasons("attention")

import torch

import rocm_accel
from tests.adapters.transformers.models import batch, build, logits_and_gradients
from tests.support import Routes, assert_near


def enable(**options):
    rocm_accel.enable(**{"anywhere": True, "low_memory": True, "rope": "torch", **options})


def checkpointed(model_type="llama", device="cpu", is_reentrant=False, **changes):
    model = build(model_type, device, **changes).train()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def step(model):
    torch.manual_seed(3)
    return logits_and_gradients(model, batch("plain", model.device))


def compare(work, **options):
    rocm_accel.disable()
    stock = work()
    enable(**options)
    routes = Routes()
    assert_near(work(), stock, 5e-5)
    return routes

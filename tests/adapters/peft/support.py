import pytest
import torch

import rocm_accel
from tests.adapters.transformers.models import batch, build
from tests.support import Routes, assert_near

peft = pytest.importorskip("peft")
BACKEND = "triton" if torch.cuda.is_available() else "torch"
#: A tiny Llama has this many LoRA layers.
LAYERS = 14


def adapted(device="cpu", dtype=torch.float32, base=None, **options):
    base = base or build("llama", device, dtype, attention_bias=True)
    options = {"target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(base, peft.LoraConfig(**options)).train()


def step(model, **options):
    """The logits and all gradients, for a random gradient and with the same random numbers each time."""
    model.zero_grad()
    torch.manual_seed(3)
    logits = model(**batch("plain", model.device), use_cache=False, **options).logits
    if logits.requires_grad:
        logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits))
    return [logits.detach(), *(x.grad.clone() for x in model.parameters() if x.grad is not None)]


def compare(work, tolerance=2e-5, **settings):
    """Only PEFT is patched. Gives the routes of our turn."""
    rocm_accel.disable()
    stock = work()
    rocm_accel.enable(**{"hosts": "peft", "anywhere": True, **settings})
    routes = Routes()
    assert_near(work(), stock, tolerance)
    return routes

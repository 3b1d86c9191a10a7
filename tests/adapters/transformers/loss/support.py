import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.adapters.transformers.loss.head_call import HeadCall
from tests.adapters.transformers.models import VOCABULARY, batch, build

BACKEND = "triton" if torch.cuda.is_available() else "torch"


def enable(**options):
    """The loss alone."""
    others = {op: "host" for op in registry.OPS if op != "loss"}
    rocm_accel.enable(**{"anywhere": True, "loss": BACKEND, **others, **options})


def tiny(model_type="llama", device="cpu", **changes):
    """Narrow enough for its logits to be larger than its head, or they would be computed at once."""
    return build(model_type, device, **{"num_hidden_layers": 1, "hidden_size": 8, **changes}).eval()


def labelled(device="cpu"):
    inputs = batch("right", device)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    assert labels.max() < VOCABULARY
    return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "labels": labels}


def gradients(model):
    return [p.grad.clone() for p in model.parameters() if p.grad is not None]


def loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    (3 * loss).backward()
    return [loss.detach(), *gradients(model)]


def before_and_after(function, **options):
    """The results of stock, and then ours."""
    rocm_accel.disable()
    stock = function()
    enable(**options)
    return stock, function()


def watch_products(monkeypatch: pytest.MonkeyPatch):
    """One entry for each time that deferred logits are computed after all."""
    seen, product = [], HeadCall.product
    monkeypatch.setattr(HeadCall, "product", lambda call: seen.append(1) or product(call))
    return seen

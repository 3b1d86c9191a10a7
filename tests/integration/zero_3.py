"""One rank of the job that ``test_ranks.py`` starts with torchrun."""

from unittest import mock

import deepspeed
import peft
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param

import rocm_accel
from tests.adapters.transformers.loss.support import labelled, tiny, watch_products
from tests.support import Products, Routes, assert_near

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "zero_allow_untested_optimizer": True,
    # Without these, weights as small as ours would never be partitioned.
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    },
}


def checkpointed():
    (model := tiny("gemma2", head_dim=8)).gradient_checkpointing_enable({"use_reentrant": True})
    return model


def with_a_copied_head():
    options = peft.LoraConfig(
        target_modules=["up_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    return peft.get_peft_model(tiny(), options)


def frozen_head():
    (model := tiny()).lm_head.requires_grad_(False)
    return model


def only_the_head():
    (model := tiny("phi3")).model.requires_grad_(False)
    return model


def train(model):
    """Gives the losses, the logits of a step whose weights have moved since, and the final weights."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=0.5)
    engine, *_ = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=CONFIG)
    inputs, losses = {name: x[[deepspeed.comm.get_rank()]] for name, x in labelled().items()}, []
    inputs["labels"] = inputs["input_ids"]
    computed.clear()
    with Products() as products:
        for _ in range(6):
            engine.backward((output := engine(**inputs, use_cache=False)).loss)
            engine.step()
            losses.append(output.loss.detach())
    assert not computed
    assert all(weight.numel() == 0 for weight in model.parameters())
    engine.eval()
    with torch.no_grad():
        losses.append(engine(**inputs, use_cache=False).loss)
    return [*losses, output.logits.detach(), *map(safe_get_full_fp32_param, weights)], products.flops


# DeepSpeed would first compile a quicker way to talk between CPUs.
with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
    deepspeed.init_distributed("gloo")
# transformers loads a model inside this context, which replaces torch's linear function for good.
with deepspeed.zero.Init(config_dict_or_path=CONFIG):
    torch.nn.Linear(2, 2)
computed = watch_products(pytest.MonkeyPatch())
for make in (tiny, checkpointed, with_a_copied_head, frozen_head):
    rocm_accel.disable()
    stock, stock_flops = train(make())
    rocm_accel.enable(anywhere=True, rope="torch", loss="torch", attention="host")
    routes = Routes()
    ours, flops = train(make())
    assert_near(ours, stock, 1e-4)
    assert routes.calls("loss") == {"torch": 7}, routes.reasons("loss")
    assert routes.backends("glu") == routes.backends("norm") == {"torch"}, routes.reasons("glu")
    assert flops <= stock_flops, (make, flops, stock_flops)


# ZeRO-3 raises or hangs unless all ranks call the same modules in the same order.
for make in (tiny, checkpointed, only_the_head, with_a_copied_head):
    rocm_accel.disable()
    stock, _ = train(make())
    if deepspeed.comm.get_rank():
        rocm_accel.enable(anywhere=True, rope="torch", loss="torch", attention="host")
    assert_near(train(make())[0], stock, 1e-4)

# Outside ZeRO-3's hooks, as while TRL generates, its linear function is still in place.
rocm_accel.enable(hosts=["peft"], anywhere=True, strict=True)
routes = Routes()
with_a_copied_head()(labelled()["input_ids"])
assert "DeepSpeed ZeRO-3 has replaced" in routes.reasons("lora")
print("trained")

"""Heads that PEFT has adapted or copied."""

import pytest
import torch

from tests.adapters.transformers.loss.support import (
    BACKEND,
    before_and_after,
    enable,
    gradients,
    labelled,
    loss_and_gradients,
    tiny,
)
from tests.support import Products, assert_near

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*(tie|lora_bias)")
ON_THE_HEAD = {"target_modules": ["q_proj", "lm_head"], "r": 2, "lora_alpha": 3}
HEADS = {
    "LoRA": ON_THE_HEAD,
    "LoRA with dropout and a bias": {**ON_THE_HEAD, "lora_dropout": 0.3, "lora_bias": True},
    "a copy": {"modules_to_save": ["lm_head"]},
    "a copy, with the embedding's": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


def adapted(head, model_type="llama", device="cpu", dtype=torch.float32, **changes):
    options = peft.LoraConfig(
        **{"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], **HEADS[head], **changes}
    )
    model = peft.get_peft_model(tiny(model_type, device).to(dtype), options).train()
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.3)
    return model


def compare(work, tolerance=1e-5):
    def seeded():
        torch.manual_seed(1)
        return work()

    stock, ours = before_and_after(seeded, lora="torch")
    assert_near(ours, stock, tolerance)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "cohere"])
def test_the_loss_stays_fused(device, routes, products, head, model_type):
    model = adapted(head, model_type, device)
    compare(lambda: loss_and_gradients(model, labelled(device)))
    assert (routes.calls("loss"), products) == ({BACKEND: 1}, [])


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("is_early", [False, True])
def test_the_logits_are_stock_s_before_backward_and_after_a_step(device, head, is_early):
    def work():
        output = (model := adapted(head, "gemma2", device))(**labelled(device))
        (output.loss + (output.logits.square().mean() if is_early else 0)).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        return [output.logits.detach(), *gradients(model)]

    compare(work)


@pytest.mark.parametrize("head", ["LoRA", "a copy"])
def test_disabled_and_merged_adapters_keep_it_fused(device, routes, head):
    def work():
        with (model := adapted(head, "llama", device)).disable_adapter():
            disabled = model(**labelled(device)).loss
        model.merge_adapter()
        return [disabled.detach(), model(**labelled(device)).loss.detach()]

    compare(work)
    assert routes.calls("loss") == {BACKEND: 2}


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_on_a_bf16_head(device, routes, autocast):
    model = adapted("LoRA", "llama", device, torch.bfloat16)
    compare(
        torch.autocast(device.type, torch.bfloat16, autocast)(
            lambda: loss_and_gradients(model, labelled(device))
        ),
        3e-2,
    )
    assert routes.calls("loss") == {BACKEND: 1}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_dora": True}, "a variant of LoRA"),
        ({"dtype": torch.float16}, "wider dtype than the head's fp16"),
    ],
)
def test_other_adapters_stay_with_peft(device, routes, changes, reason):
    model = adapted("LoRA", "llama", device, **changes)
    compare(lambda: loss_and_gradients(model, labelled(device)), 3e-3)
    assert routes.calls("loss") == {"host": 1}
    assert reason in routes.reasons("loss")


def test_the_frozen_head_gets_no_gradient(device, routes):
    model, costs = adapted("LoRA", "llama", device), []

    def work():
        with Products() as counter:
            found = loss_and_gradients(model, labelled(device) | {"labels": labelled(device)["input_ids"]})
        costs.append(counter.flops)
        return found

    compare(work)
    assert costs[1] <= costs[0]
    assert routes.calls("loss") == {BACKEND: 1}


def edited_between_the_passes(model, device, autocast=False):
    with torch.autocast(device.type, torch.bfloat16, autocast):
        loss = model(**labelled(device)).loss
    model.lm_head.lora_B["default"].weight.data.mul_(2)
    loss.backward()
    return gradients(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_that_changes_before_the_backward_pass_raises(device, dtype):
    model = adapted("LoRA", "llama", device, dtype)
    enable(lora="torch")
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        edited_between_the_passes(model, device)


def test_under_autocast_such_a_change_is_harmless_as_in_stock(device, routes):
    compare(lambda: edited_between_the_passes(adapted("LoRA", "llama", device), device, True), 3e-2)
    assert routes.calls("loss") == {BACKEND: 1}

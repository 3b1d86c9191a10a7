import pytest
import torch

from tests.adapters.transformers.hybrids import TOLERANCE, hybrid, with_vision
from tests.adapters.transformers.unpad.support import compare, enable, padded
from tests.support import assert_near


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "kimi_linear", "lfm2", "bamba", "falcon_h1"])
def test_hybrids_lose_their_padding(device, model_type):
    model = hybrid(model_type, device).train()
    model.gradient_checkpointing_enable()
    compare(model, padded("both", device), tolerance=TOLERANCE)


def test_the_class_that_checkpoints_load_as_does_too(device):
    (model := with_vision(device)).model.visual.requires_grad_(False)
    compare(model, padded("right", device), tolerance=TOLERANCE)


@pytest.mark.parametrize("model_type", ["qwen3_next", "lfm2", "bamba"])
def test_generation_can_go_on_from_the_cache(device, routes, model_type):
    model, inputs = hybrid(model_type, device), padded("left", device, labels=False)

    @torch.no_grad()
    def next_logits():
        cache = model(**inputs, use_cache=True).past_key_values
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        return [model(inputs["input_ids"][:, -1:], attention_mask=mask, past_key_values=cache).logits]

    stock = next_logits()
    enable()
    assert_near(next_logits(), stock, TOLERANCE)
    assert routes.calls("unpad") == {"packed": 1, "host": 1}


def test_left_padding_stays_where_a_bias_lets_it_count(device):
    model = hybrid("lfm2", device, conv_bias=True)
    compare(model, padded("left", device), stays="Lfm2ShortConv carries padding on the left")
    compare(model, padded("right", device))


def test_the_report_names_a_layer_that_is_not_told_the_boundaries(device):
    compare(hybrid("jamba", device), padded("right", device), stays="JambaMambaMixer mixes tokens outside")

"""Packed batches of hybrids, against stock on each document by itself."""

import sys
import warnings

import pytest
import torch

from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.adapters.transformers.conv.wrappers import has_convolution
from tests.adapters.transformers.decode.support import cache_of
from tests.adapters.transformers.hybrids import OURS, TOLERANCE, hybrid
from tests.adapters.transformers.models import batch, logits_and_gradients
from tests.adapters.transformers.unpad.support import enable
from tests.support import assert_near, error


def numbers_of(inputs):
    return (inputs["position_ids"] == 0).flatten().cumsum(0).view_as(inputs["position_ids"]).int()


def bounds_of(inputs):
    """TRL ends them with empty sequences."""
    numbers = numbers_of(inputs).flatten()
    return torch.searchsorted(numbers, torch.arange(1, 12, device=numbers.device)).int()


def one_by_one(model, inputs):
    model.zero_grad()
    tokens = inputs["input_ids"]
    documents = tokens.flatten().split(numbers_of(inputs).flatten().bincount()[1:].tolist())
    logits = torch.cat([model(x[None], use_cache=False).logits[0] for x in documents]).view(*tokens.shape, -1)
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits))
    return [logits.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


@pytest.mark.parametrize(
    "model_type", ["qwen3_5_text", "kimi_linear", "olmo_hybrid", "lfm2", "bamba", "falcon_h1", "zamba"]
)
def test_no_state_crosses_between_documents(device, routes, model_type):
    # With larger weights, Zamba's and OLMo's own rounding errors come close to the tolerance.
    model, inputs = hybrid(model_type, device, initializer_range=0.08).train(), batch("packed", device)
    exact = one_by_one(model, inputs)
    assert error(logits_and_gradients(model, inputs)[0], exact[0]) > 0.05
    model.gradient_checkpointing_enable()
    enable(unpad=False)
    assert_near(logits_and_gradients(model, inputs, seq_idx=numbers_of(inputs)), exact, TOLERANCE)
    assert routes.calls("conv") == {OURS: 2 * sum(map(has_convolution, model.modules()))}


@pytest.mark.parametrize("model_type", ["qwen3_next", "kimi_linear", "bamba"])
def test_the_bounds_for_flash_attention_do_as_well(device, model_type):
    model = hybrid(model_type, device).train()
    inputs = {name: x.view(1, -1) for name, x in batch("packed", device).items()}
    exact = one_by_one(model, inputs)
    enable(unpad=False)
    bounds = bounds_of(inputs)
    with torch.inference_mode():
        model(**inputs, cu_seq_lens_q=bounds, use_cache=False)
    assert_near(logits_and_gradients(model, inputs, cu_seq_lens_q=bounds), exact, TOLERANCE)


def test_bounds_that_do_not_fit_are_reported(device, routes):
    model, tokens = hybrid("bamba", device), batch("plain", device)["input_ids"]
    enable(unpad=False)
    model(tokens, cu_seq_lens_q=torch.tensor([0, 2, 5], device=device), use_cache=False)
    assert "documents may mix" in routes.reasons("conv")


def test_a_convolution_that_stays_with_the_host_restarts_too(device, routes):
    model, inputs = hybrid("qwen3_next", device, hidden_act="gelu"), batch("packed", device)
    exact = one_by_one(model, inputs)
    enable(unpad=False)
    assert_near(logits_and_gradients(model, inputs, seq_idx=numbers_of(inputs)), exact, TOLERANCE)
    assert routes.calls("conv") == {"host": 1}


def test_a_refilled_statement_is_read_again(device):
    model, inputs = hybrid("qwen3_next", device), batch("packed", device)
    exact, numbers = one_by_one(model, inputs), torch.zeros_like(inputs["input_ids"])
    enable(unpad=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model(**inputs, seq_idx=numbers, use_cache=False)
    # A collective leaves the count of edits as it is, too.
    numbers.data.copy_(numbers_of(inputs))
    assert_near(logits_and_gradients(model, inputs, seq_idx=numbers), exact, TOLERANCE)


def test_a_compiled_model_keeps_them_apart_too(device):
    model, inputs = hybrid("qwen3_next", device), batch("packed", device)
    exact = one_by_one(model, inputs)
    enable(unpad=False)
    model.model.layers[0].compile(backend="eager")
    assert_near(logits_and_gradients(model, inputs, seq_idx=numbers_of(inputs)), exact, TOLERANCE)


def test_positions_alone_give_stock_s_results_and_a_warning(device, monkeypatch):
    monkeypatch.setattr(leak_check, "warned", False)
    model, inputs = hybrid("lfm2", device), batch("packed", device)
    stock = logits_and_gradients(model, inputs)
    enable(unpad=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(**inputs, seq_idx=numbers_of(inputs), use_cache=False)
        hybrid("mamba2", device)(**batch("plain", device))
        model(**batch("plain", device), use_cache=False)
    with pytest.warns(RuntimeWarning, match="carry each document into the next"):
        assert_near(logits_and_gradients(model, inputs), stock, 5e-5)


def test_numbers_alone_give_a_warning_about_eager_attention(device, monkeypatch):
    monkeypatch.setattr(leak_check, "warned", False)
    model, inputs = hybrid("lfm2", device, attn_implementation="eager"), batch("packed", device)
    enable(unpad=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(**inputs, seq_idx=numbers_of(inputs), use_cache=False)
    with pytest.warns(RuntimeWarning, match="documents attend to each other"):
        model(inputs["input_ids"], seq_idx=numbers_of(inputs), use_cache=False)


@torch.no_grad()
def test_a_cache_goes_on_from_each_row_s_last_document(device):
    model, tokens = hybrid("mamba2", device), batch("plain", device)["input_ids"]
    if not hasattr(sys.modules[type(model).__module__], "causal_conv1d_forward"):
        pytest.skip("in this release, Mamba 2 drops the boundaries")
    # The last documents are shorter than the filter, or fill it.
    starts, length = (12, 11, 5), tokens.shape[1] - 1
    exact = torch.cat(
        [model(row[None, start:]).logits[:, -1] for row, start in zip(tokens, starts, strict=True)]
    )
    numbers = (torch.arange(length) >= torch.tensor(starts)[:, None]).int().to(device)
    enable(unpad=False)
    cache = cache_of(model(tokens[:, :length], seq_idx=numbers, use_cache=True))
    assert_near([model(tokens[:, length:], cache=cache).logits[:, -1]], [exact], TOLERANCE)

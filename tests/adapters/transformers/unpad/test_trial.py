"""What only a model's behaviour shows."""

import pytest
import torch
import transformers
from torch import nn

from tests.adapters.transformers.models import IS_V5, build
from tests.adapters.transformers.unpad.support import compare, enable, padded
from tests.support import Routes, needs_bias_by_position

HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "mlp_only_layers": [0, 1]},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    },
}


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_a_hybrid_keeps_its_padding_where_conv_is_not_routed(model_type):
    model, inputs = build(model_type, **HYBRIDS[model_type]), padded("left")
    stays = f"{'Lfm2ShortConv' if model_type == 'lfm2' else 'GatedDeltaNet'} mixes tokens outside attention"
    # In 4.57, their cache is of a class that we do not know.
    _, before = compare(model, inputs, stays, {"conv": "host"}, use_cache=IS_V5)
    inputs["input_ids"][0] = 5
    assert torch.equal(model(**inputs).logits[1], before.logits[1])


class After(nn.Module):
    """Runs an MLP, and then does something that packing would change."""

    def __init__(self, mlp, change):
        super().__init__()
        self.mlp, self.change = mlp, change
        self.register_buffer("table", torch.zeros(64, 1))

    def forward(self, x):
        return self.change(self, self.mlp(x))


def _unlike_before_rows(self, x):
    """Gives another value before a row of the trial's padded pass, as cuDNN's attention does."""
    if x.shape[:2] == (3, 21):
        x[0, 8] += 1
    return x


def _keep_statistics(self, x):
    self.table.add_(1)
    return x


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda self, x: x + 0 * x.roll(1, 1), "mixes tokens outside attention"),
        (lambda self, x: x + x.mean(1, keepdim=True) if self.training else x, "mixes tokens outside"),
        (lambda self, x: x * (1 + torch.arange(x.shape[1]) // 8192)[:, None], "derives positions from"),
        (lambda self, x: x * ((x > 0).cumsum(1) < 512), "cumsum along the sequence"),
        (lambda self, x: x + self.table[: x.shape[1]], "slices a weight or buffer"),
        (lambda self, x: x * x.shape[1] / 14, "other results"),
        (_keep_statistics, "updates a buffer"),
    ],
)
@pytest.mark.usefixtures("as_host_code")
def test_a_layer_that_is_added_later(change, reason):
    model = build("llama")
    enable()
    model(**padded())
    layer = model.model.layers[0]
    layer.mlp = After(layer.mlp, change)
    model(**padded())
    assert layer.mlp.table.max() == (change is _keep_statistics)
    compare(model, padded(), stays=reason)


@pytest.mark.skipif(not IS_V5, reason="OPT makes its own masks in 4.57")
def test_positions_that_the_model_derives_from_its_mask():
    model = build("opt", ffn_dim=32, word_embed_proj_dim=64).eval()
    compare(model, padded("left"), stays="other results")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's kernels take dropout")
def test_attention_that_no_back_end_takes_in_training():
    model = build("llama", attention_dropout=0.5)
    compare(model.eval(), padded())
    routes = Routes()
    model.train()(**padded())
    assert "it needs a dense attention mask" in routes.reasons("unpad")


@pytest.mark.usefixtures("as_host_code")
def test_a_host_that_gives_other_values_where_no_key_is_seen():
    model, inputs = build("llama"), padded("left")
    model.model.norm = After(model.model.norm, _unlike_before_rows)
    compare(model, inputs, stays="prediction from a padded position")
    inputs["labels"][:, 1:].masked_fill_(inputs["attention_mask"][:, :-1] == 0, -100)
    compare(model, inputs)


def test_classifiers():
    config, inputs = build("llama").config, padded(labels=False)
    pooling = transformers.AutoModelForSequenceClassification.from_config(config)
    scored = {"loss_of": lambda output: output.logits.square().sum()}
    compare(pooling, inputs, **scored)
    compare(pooling, padded("left", labels=False), **scored)
    other_padding = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, 5)
    compare(pooling, {**inputs, "input_ids": other_padding}, stays="pools a padded position", **scored)
    own_code = transformers.AutoModelForSequenceClassification.from_config(build("gpt2").config).eval()
    compare(own_code, inputs, stays="pools each row", **scored)
    compare(pooling, {**inputs, "labels": torch.tensor([0, 1, 1])})
    compare(own_code, {**inputs, "labels": torch.tensor([0, 1, 1])}, stays="one entry for each token")
    tagging = transformers.AutoModelForTokenClassification.from_config(config).eval()
    compare(tagging, {**inputs, "labels": torch.where(inputs["attention_mask"] == 1, 1, -100)})


@pytest.mark.usefixtures("as_host_code")
def test_a_loss_function_that_reads_all_logits():
    model = build("llama")
    model.loss_function = lambda logits, **_: logits.logsumexp(-1).square().mean()
    compare(model, padded(), stays="its head or its loss reads padded positions")


def _wrap_the_mlp(model, spy, monkeypatch):
    model.model.layers[0].mlp = After(model.model.layers[0].mlp, lambda self, x: spy(x))


def _replace_an_activation(model, spy, monkeypatch):
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = spy


def _replace_a_helper(model, spy, monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", spy)


def _replace_the_loss(model, spy, monkeypatch):
    model.loss_function = lambda logits, **_: spy(logits).square().mean()


@pytest.mark.parametrize(
    "alter", [_wrap_the_mlp, _replace_an_activation, _replace_a_helper, _replace_the_loss]
)
def test_code_of_the_users_keeps_the_padding_and_is_never_tried(alter, monkeypatch):
    model, rows = build("llama"), set()
    enable()
    model(**padded())
    alter(model, lambda x: rows.add((len(x), 14 in x.shape)) or x, monkeypatch)
    routes = Routes()
    model(**padded())
    assert "runs code that is not stock" in routes.reasons("unpad")
    assert rows == {(3, True)}


def test_the_verdict_follows_a_change_of_an_attribute():
    model = build("llama")
    compare(model, padded())
    model.model.embed_tokens.max_norm = 0.5
    before, routes = model.model.embed_tokens.weight.detach().clone(), Routes()
    model(**(inputs := padded()))
    assert "changes its weights" in routes.reasons("unpad")
    changed = (model.model.embed_tokens.weight != before).any(1).nonzero().flatten()
    assert set(changed.tolist()) <= set(inputs["input_ids"].flatten().tolist())


@needs_bias_by_position
def test_the_verdict_follows_the_shape_of_a_weight():
    model = build("llama", mlp_bias=True)
    compare(model, padded())
    model.model.layers[0].mlp.down_proj.bias = nn.Parameter(torch.randn(14, 64))
    compare(model, padded(), stays="a trial pass raised")


def test_an_embedding_whose_gradient_counts_the_padding():
    model = build("llama")
    model.model.embed_tokens.scale_grad_by_freq = True
    compare(model, padded(), stays="scale_grad_by_freq")


@pytest.mark.usefixtures("as_host_code")
def test_the_trial_calls_no_module_of_the_model_and_changes_none(monkeypatch):
    model, called, call = (
        build("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0}),
        [],
        nn.Module._call_impl,
    )
    monkeypatch.setattr(
        nn.Module, "_call_impl", lambda self, *a, **k: called.append(self) or call(self, *a, **k)
    )
    enable()
    routes = Routes()
    with torch.autocast("cpu"):
        model(**padded()).loss.backward()
    assert routes.calls("unpad") == {"packed": 1}
    assert (
        called.count(model.model.layers[0]) == 1 < sum(type(x) is type(model.model.layers[0]) for x in called)
    )
    assert all(p.grad is not None for p in model.parameters())


def test_the_trial_draws_no_random_numbers_and_keeps_the_mode(routes):
    model, states = build("gpt2", attn_pdrop=0.0), []
    enable()
    for _ in range(2):
        torch.manual_seed(0)
        states.append((model(**padded()).loss, torch.get_rng_state()))
    assert routes.calls("unpad") == {"packed": 2}
    assert all(map(torch.equal, *states))
    assert all(module.training for module in model.modules())

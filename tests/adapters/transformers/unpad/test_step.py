"""Steps without their padding are stock's."""

import copy

import pytest
import torch
import torch.nn.functional as F

import rocm_accel
from tests.adapters.transformers.models import DECODERS, IS_V5, LENGTH, build
from tests.adapters.transformers.unpad.support import compare, enable, padded, product_flops, step
from tests.support import assert_near

pytestmark = pytest.mark.filterwarnings("error:rocm_accel")


def own_loss(inputs):
    def loss_of(output):
        return F.cross_entropy(output.logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:])

    return loss_of


@pytest.mark.parametrize("model_type", [*DECODERS, *["bert", "modernbert"] * IS_V5])
def test_models(model_type, device):
    enable()
    model = build(model_type, device)
    for form in ("right", "left", "both"):
        compare(model, padded(form, device))


def test_it_is_off_unless_asked_for(routes, monkeypatch):
    model = build("llama")
    forward = type(model.model).forward
    rocm_accel.enable(anywhere=True)
    model(**padded())
    assert not routes.calls("unpad")
    monkeypatch.setenv("ROCM_ACCEL_UNPAD", "yes")
    assert not rocm_accel.enable(anywhere=True).to_dict()["hosts"]["transformers"]["notes"]
    model(**padded())
    assert routes.calls("unpad") == {"packed": 1}
    rocm_accel.enable(anywhere=True, unpad=False)
    assert type(model.model).forward is forward


@pytest.mark.parametrize("labels", [True, False])
def test_products_cost_what_the_real_tokens_do(labels):
    model, inputs = build("llama"), padded(labels=labels)
    stock = product_flops(lambda: model(**inputs))
    enable(loss="host")
    model(**inputs)
    share = inputs["attention_mask"].double().mean()
    assert product_flops(lambda: model(**inputs)) == pytest.approx(stock * float(share))


def test_the_other_ops_serve_the_packed_row(routes):
    compare(build("llama"), padded())
    ops = "attention", "rope", "norm", "glu", "loss"
    assert all(routes.calls(op) and "host" not in routes.backends(op) for op in ops)


def test_the_device_is_read_once_and_the_trial_is_not_reported(waits, routes):
    model, inputs = build("gemma3_text"), padded("left")
    model.gradient_checkpointing_enable()
    enable(loss="host")
    model(**inputs)
    assert routes.calls("attention") == {"torch": 2}
    for _ in range(2):
        waits.clear()
        model(**inputs).loss.backward()
        assert len(waits) == 1


@pytest.mark.parametrize("form", ["right", "left"])
def test_hidden_states_and_a_loss_of_ones_own(form):
    inputs = padded(form)
    real, loss_of = inputs["attention_mask"].bool(), own_loss(dict(inputs))
    del inputs["labels"]
    stock, ours = compare(build("llama"), inputs, loss_of=loss_of, output_hidden_states=True)
    assert [x.shape for x in ours.hidden_states] == [x.shape for x in stock.hidden_states]
    assert_near(*([x.detach()[real] for x in output.hidden_states] for output in (ours, stock)), 2e-5)
    before_real = F.pad(real[:, 1:], (0, 1))
    assert not any(x[~real & ~before_real].any() for x in (*ours.hidden_states, ours.logits))


def test_router_logits_and_the_balancing_loss(routes):
    model = build("mixtral", num_local_experts=4, router_aux_loss_coef=1.0, output_router_logits=True)
    inputs = padded("both")
    stock, ours = compare(model, inputs)
    real = inputs["attention_mask"].flatten().bool()
    assert [x.shape for x in ours.router_logits] == [x.shape for x in stock.router_logits]
    assert_near(*([o.aux_loss.detach(), o.router_logits[1].detach()[real]] for o in (ours, stock)), 2e-5)
    # No gradient of that loss reached the padding.
    model(**inputs)
    assert routes.calls("unpad") == {"packed": 2}


def test_decoding_goes_on_from_the_returned_cache():
    model, inputs = build("gemma3_text").eval(), padded("left")
    outputs = compare(model, inputs)
    following = {"input_ids": inputs["input_ids"][:, -1:]}
    following["attention_mask"] = F.pad(inputs["attention_mask"], (0, 1), value=1)
    stock, ours = (model(**following, past_key_values=o.past_key_values).logits.detach() for o in outputs)
    assert_near([ours], [stock], 2e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing(reentrant):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    model = build("mistral")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    compare(peft.get_peft_model(model, config).train(), padded("left"))


def test_two_batches_before_one_checkpointed_backward_pass(routes):
    model = build("llama")
    model.gradient_checkpointing_enable()

    def both():
        return step(model, padded("left"), lambda output: output.loss + model(**padded("both")).loss)[1]

    stock = both()
    enable()
    assert_near(both(), stock, 5e-5)
    assert routes.calls("unpad") == {"packed": 2}


def test_given_positions_and_embeddings():
    model, inputs = build("gpt2").eval(), padded("left")
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) * 3) % 7
    inputs["inputs_embeds"] = model.transformer.wte(inputs.pop("input_ids")).detach()
    compare(model, inputs)


def test_dynamic_rope_sees_the_padded_length():
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    stock_model = build("llama", max_position_embeddings=LENGTH - 3, rope_scaling=scaling)
    model, inputs = copy.deepcopy(stock_model), padded("both")
    _, stock = step(stock_model, inputs)
    enable()
    output, ours = step(model, inputs)
    assert not output.logits[:, -1].any()
    assert_near(ours, stock, 5e-5)


def test_a_backbone_by_itself_and_a_tuple(routes):
    model, inputs = build("llama").model, padded(labels=False)
    stock = model(*inputs.values(), return_dict=False)[0].detach()
    enable()
    with torch.inference_mode():
        ours = model(*inputs.values(), return_dict=False)[0]
    assert routes.calls("unpad") == {"packed": 1}
    assert_near([ours], [stock * inputs["attention_mask"][..., None]], 2e-5)


def test_a_loss_that_reads_the_padding_is_noticed(routes):
    model, inputs = build("llama"), padded(labels=False)
    enable()
    model(**inputs).logits.sum().backward()
    with pytest.warns(RuntimeWarning, match="depended on outputs at padded positions"):
        model(**inputs)
    assert model(**inputs).logits[-1, -1].any()
    assert routes.calls("unpad") == {"packed": 1, "host": 2}

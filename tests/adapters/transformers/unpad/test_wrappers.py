"""Steps without their padding are stock's."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers

import rocm_accel
from rocm_accel.adapters.transformers.unpad import packed_batch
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
def test_a_loss_of_ones_own(form):
    inputs = padded(form)
    loss_of = own_loss(dict(inputs))
    del inputs["labels"]
    compare(build("llama"), inputs, loss_of=loss_of)


def test_logits_in_another_order():
    model, inputs, order = build("llama"), padded(labels=False), torch.arange(LENGTH).flip(0)
    stock = model(**inputs, logits_to_keep=order).logits.detach()
    enable()
    ours, real = (
        model(**inputs, logits_to_keep=order).logits.detach(),
        inputs["attention_mask"].flip(1).bool(),
    )
    assert_near([ours[real]], [stock[real]], 2e-5)
    assert not torch.equal(ours[~real], stock[~real])


def mixtral():
    return build("mixtral", num_local_experts=4, router_aux_loss_coef=1.0, output_router_logits=True)


def test_hidden_states_and_router_logits_without_gradients(routes):
    model, inputs = mixtral(), padded()
    real = inputs["attention_mask"].bool()

    @torch.no_grad()
    def results():
        output = model(**inputs, output_hidden_states=True)
        assert all((x / x.norm(dim=-1, keepdim=True)).isfinite().all() for x in output.hidden_states[1:])
        return [
            output.aux_loss,
            output.router_logits[1][real.flatten()],
            *(x[real] for x in output.hidden_states),
        ]

    stock = results()
    enable()
    assert_near(results(), stock, 2e-5)
    assert routes.calls("unpad") == {"packed": 1}


def test_inner_tensors_with_gradients_keep_the_padding():
    compare(build("llama"), padded(), stays="returns hidden states", output_hidden_states=True)
    compare(mixtral(), padded(), stays="or router logits")


def test_the_balancing_loss_under_trainer_which_drops_the_router_logits(routes, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model := mixtral(), arguments)

    def results():
        loss = trainer.compute_loss(model, padded("both"))
        return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]

    stock = results()
    enable()
    assert_near(results(), stock, 5e-5)
    trainer.compute_loss(model, padded("both"), return_outputs=True)
    assert routes.calls("unpad") == {"packed": 1, "host": 1}


def test_the_loss_depends_on_the_returned_cache(routes):
    model, inputs = build("llama"), padded()

    def gradient():
        output = model(**inputs)
        return torch.autograd.grad(output.loss, output.past_key_values.layers[0].keys)

    stock = gradient()
    enable()
    assert_near(gradient(), stock, 5e-5)
    assert routes.calls("unpad") == {"packed": 1}


def test_the_cache_is_checked_only_where_a_loss_reads_it(monkeypatch):
    model, checks, check = build("llama"), [], packed_batch._checked
    monkeypatch.setattr(packed_batch, "_checked", lambda *args: checks.append(1) or check(*args))
    enable()
    model(**padded()).loss.backward()
    assert len(checks) == 1
    output = model(**padded())
    with pytest.raises(RuntimeError, match="padded positions"):
        (output.loss + output.past_key_values.layers[1].values.sum()).backward()


def test_a_steps_graph_is_freed_without_the_cycle_collector(request):
    model = build("llama").model
    enable()
    model(**padded(labels=False))
    gc.disable()
    request.addfinalizer(gc.enable)
    hidden = weakref.ref(model(**padded(labels=False)).last_hidden_state)
    assert hidden() is None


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


def test_dynamic_rope_sees_the_padded_length(routes):
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    stock_model = build("llama", max_position_embeddings=LENGTH - 3, rope_scaling=scaling)
    model, inputs = copy.deepcopy(stock_model), padded("both")
    _, stock = step(stock_model, inputs)
    enable()
    _, ours = step(model, inputs)
    assert routes.calls("unpad") == {"packed": 1}
    assert_near(ours, stock, 5e-5)


def test_a_backbone_by_itself_and_a_tuple(routes):
    model, inputs = build("llama").model, padded(labels=False)
    stock = model(*inputs.values(), return_dict=False)[0].detach()
    enable()
    with torch.inference_mode():
        ours = model(*inputs.values(), return_dict=False)[0]
    assert routes.calls("unpad") == {"packed": 1}
    real = inputs["attention_mask"].bool()
    assert_near([ours[real]], [stock[real]], 2e-5)
    assert torch.equal(ours[1, -1], ours[1, 8])


def test_a_loss_that_reads_the_padding_raises_before_any_gradient_is_stored():
    model, inputs = build("llama"), padded(labels=False)
    enable()
    with pytest.raises(RuntimeError, match="depends on outputs at padded positions"):
        model(**inputs).logits.sum().backward()
    assert all(p.grad is None for p in model.parameters())

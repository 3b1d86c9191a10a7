"""What users do to a model after it has run works as in stock."""

import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.integrations import sdpa_attention
from transformers.models.cohere import modeling_cohere
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama

import rocm_accel
from rocm_accel.adapters.probing.reflection import function_of
from tests.adapters.transformers.models import batch, build, logits_and_gradients
from tests.support import assert_near


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def without_padding(padding):
    return lambda batch, head, query, key: key >= 0


@pytest.mark.parametrize(
    ("model_type", "op", "owner", "name", "replace"),
    [
        ("llama", "rope", modeling_llama, "rotate_half", doubled),
        ("llama", "rope", modeling_llama.rotate_half, "__code__", lambda _: (lambda x: x).__code__),
        ("llama", "rope", torch, "cat", doubled),
        ("llama", "rope", torch.Tensor, "__neg__", doubled),
        ("llama", "attention", sdpa_attention, "repeat_kv", doubled),
        ("llama", "attention", masking_utils, "padding_mask_function", lambda _: without_padding),
        ("gpt_oss", "attention", modeling_gpt_oss, "repeat_kv", doubled),
        ("gpt_oss", "attention", torch.nn.functional, "softmax", doubled),
    ],
)
def test_a_patch_goes_to_the_host_until_it_is_undone(routes, model_type, op, owner, name, replace):
    def run():
        model, inputs = build(model_type), batch("left")
        results = [model(**inputs).logits.detach()]
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(owner, name, replace(getattr(owner, name)))
            results.append(model(**inputs).logits.detach())
        return [*results, model(**inputs).logits.detach()]

    stock = run()
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near(run(), stock, 1e-4)
    assert routes.calls(op) == {"torch": 4, "host": 2}


def test_another_of_the_host_s_helpers_is_probed_and_routed(routes, monkeypatch):
    def run():
        with monkeypatch.context() as patched:
            model(**batch("plain"))
            patched.setattr(modeling_llama, "rotate_half", modeling_cohere.rotate_half)
            return model(**batch("plain")).logits.detach()

    model = build("llama")
    stock = run()
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near([run()], [stock], 1e-4)
    assert routes.calls("rope") == {"torch": 4}


def test_a_new_default_is_honoured(routes, monkeypatch):
    inputs = *torch.randn(2, 2, 5, 5, 8), *torch.randn(2, 2, 5, 8)
    original = function_of(modeling_cohere.apply_rotary_pos_emb)
    expected = original(*inputs, unsqueeze_dim=2)
    monkeypatch.setattr(original, "__defaults__", original.__defaults__)
    rocm_accel.enable(anywhere=True, rope="torch")
    modeling_cohere.apply_rotary_pos_emb(*inputs)
    function_of(modeling_cohere.apply_rotary_pos_emb).__defaults__ = (*original.__defaults__[:-1], 2)
    assert_near(modeling_cohere.apply_rotary_pos_emb(*inputs), expected, 1e-5)
    assert routes.calls("rope") == {"torch": 2}


def scale_a_head(module, args):
    args[0][..., :16] *= 3


class WithoutNegation(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] if func is torch.Tensor.neg else func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("mode", "backend"), [(WithoutNegation(), "host"), (torch.device("cpu"), "torch")])
def test_a_torch_function_mode(routes, mode, backend):
    def run():
        model(**batch("left"))
        routes.reset()
        with mode:
            return model(**batch("left")).logits.detach()

    model = build("llama")
    stock = run()
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near([run()], [stock], 1e-4)
    assert routes.calls("rope") == routes.calls("attention") == {backend: 2}


@pytest.mark.parametrize("form", ["plain", "left", "packed"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.filterwarnings("ignore:.*looks packed", "ignore:.*is deprecated")
def test_a_hook_edits_attention_s_output_in_place(routes, form, checkpointed):
    def run():
        model = build("gpt_oss").train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in model.model.layers:
            layer.self_attn.o_proj.register_forward_pre_hook(scale_a_head)
        return logits_and_gradients(model, batch(form))

    stock = run()
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near(run(), stock, 1e-4)
    assert routes.backends("attention") == {"torch"}


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_rope_s_results_may_be_edited_in_place(device, routes, backend):
    def run():
        torch.manual_seed(0)
        q, k = (torch.randn(2, 5, 3, 8, device=device, requires_grad=True) for _ in range(2))
        tables = torch.randn(2, 2, 5, 8, device=device)
        rotated_q, rotated_k = modeling_llama.apply_rotary_pos_emb(
            q.transpose(1, 2), k.transpose(1, 2), *tables
        )
        return torch.autograd.grad((rotated_q.mul_(3) * rotated_k.add_(1)).sum(), (q, k))

    stock = run()
    rocm_accel.enable(anywhere=True, rope=backend)
    assert_near(run(), stock, 1e-5)
    assert routes.calls("rope") == {backend: 1}

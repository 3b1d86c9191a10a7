"""The mask that we hand to models is the host's, for everyone who looks."""

import copy
import functools
import pickle
import re
import warnings

import pytest
import torch
import transformers
from transformers import masking_utils

import rocm_accel
from rocm_accel.adapters.transformers.attention.lazy_mask import LazyMask
from rocm_accel.adapters.transformers.attention.packing import leak_check
from rocm_accel.ops.attention.call import CAUSAL
from rocm_accel.ops.attention.mask import Mask
from rocm_accel.system import devices
from tests.adapters.transformers import models
from tests.adapters.transformers.models import IS_V5, LENGTH, batch, build
from tests.support import ATTENTION, assert_near, needs_gpu, results_and_gradients, routes_when_compiled
from tests.tensor_uses import differences


def masks_of(model, run):
    seen = []
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda module, args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
        )
    run(model)
    return seen


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("how", ["plain", "left", "holes", "packed", "dynamic", "static"])
@pytest.mark.filterwarnings("ignore:.*looks packed")
def test_it_equals_the_host_s_mask(model_type, how):
    def run(model):
        if how in ("dynamic", "static"):
            return models.generate(model, batch("left"), cache_implementation=how)
        return model(**batch(how), use_cache=False)

    stock = masks_of(build(model_type), run)
    rocm_accel.enable(anywhere=True, rope="host")
    ours = masks_of(build(model_type), run)
    assert any(isinstance(mask, LazyMask) for mask in ours)
    for mask, expected in zip(ours, stock, strict=True):
        assert mask is expected is None or (mask.dtype == expected.dtype and torch.equal(mask, expected))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_every_public_method_and_attribute(dtype):
    description = Mask(CAUSAL, torch.arange(3), torch.tensor([[False, True, True], [True] * 3]))

    def lazy():
        return LazyMask.of(description, (2, 1, 3, 3), dtype)

    assert differences(lazy, lambda: lazy().materialize()) == []


def test_it_survives_what_bypasses_dispatch():
    rocm_accel.enable(anywhere=True, rope="host")
    mask = masks_of(build("llama"), lambda model: model(**batch("left")))[0]
    dense = mask.clone()
    assert mask.tolist() == mask.numpy().tolist() == dense.tolist()
    assert torch.equal(copy.deepcopy(mask), dense)
    assert b"rocm_accel" not in pickle.dumps(mask)
    assert torch.equal(pickle.loads(pickle.dumps(mask)), dense)


def _through_a_view(mask):
    mask[:, :, 5:, 4] = False


def _through_an_alias(mask):
    mask.detach().logical_and_(torch.arange(LENGTH) != 4)


def _through_data(mask):
    mask.data[..., 5:, 4] = False


def _through_numpy(mask):
    mask[0, 0].numpy()[5:, 4] = False


def _through_dlpack(mask):
    torch.from_dlpack(mask)[..., 5:, 4] = False


def _by_assigning_data(mask):
    mask.data = torch.ones_like(mask)


def _after_an_idle_move(mask):
    mask.to(mask.device)[..., 5:, 4] = False


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "edit",
    [
        _through_a_view,
        _through_an_alias,
        _through_data,
        _after_an_idle_move,
        _through_numpy,
        _through_dlpack,
        _by_assigning_data,
        lambda mask: torch._foreach_copy_([mask], [torch.ones_like(mask)]),
        lambda mask: torch.logical_or(mask, ~mask, out=mask),
        lambda mask: mask.untyped_storage().fill_(1),
        lambda mask: mask.set_(torch.ones_like(mask)),
        lambda mask: mask.fill_(True),
        lambda mask: mask.flatten(0, 1).fill_(True),
        lambda mask: mask.chunk(2)[0].fill_(True),
    ],
)
def test_an_edit_in_place_is_honoured(routes, edit, mode):
    def run():
        model = build("llama")
        model.model.layers[1].self_attn.register_forward_pre_hook(
            lambda module, args, kwargs: [edit(kwargs["attention_mask"]), None][1], with_kwargs=True
        )
        with mode():
            return model(**batch("left")).logits.detach()

    stock = run()
    rocm_accel.enable(anywhere=True, rope="host")
    assert_near([run()], [stock], 1e-5)
    assert routes.calls("attention") == {"torch": 1, "host": 1}
    assert "edited the mask in place" in routes.reasons("attention")


def test_an_idle_move_keeps_it_lazy_and_numpy_does_not():
    rocm_accel.enable(anywhere=True, rope="host")
    with torch.inference_mode():
        mask = masks_of(build("llama"), lambda model: model(**batch("left")))[0]
        assert mask.to("cpu").contiguous() is mask
    assert mask.built is None
    mask.detach().numpy()
    assert mask.built is not None


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_offloaded_checkpoints_recompute_on_the_same_route(rocm, reentrant):
    """GPT-2 passes its mask by position, so a checkpoint saves it. Each route has its own dropout."""

    def gradients(offload):
        model = build("gpt2", attn_pdrop=0.2, resid_pdrop=0.0, embd_pdrop=0.0).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.autograd.graph.save_on_cpu(pin_memory=offload):
            return models.logits_and_gradients(model, batch("right"))

    stock = gradients(offload=False)
    rocm("2.13")
    rocm_accel.enable(rope="host", attention="aotriton")
    assert_near(gradients(offload=True), stock, 1e-4)


@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function"])
def test_an_unknown_overlay_stays_with_the_host(routes, monkeypatch, overlay):
    def with_overlay(**arguments):
        return masking_utils.create_causal_mask(**arguments, **{overlay: lambda b, h, q, k: k % 3 == 0})

    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", with_overlay)
    stock = build("llama")(**batch("left")).logits
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near([build("llama")(**batch("left")).logits.detach()], [stock.detach()], 1e-5)
    assert routes.calls("attention") == {"host": 2}
    assert routes.calls("rope") == {"torch": 2}
    assert "the mask is dense" in routes.reasons("attention")


def test_a_model_may_pass_it_to_sdpa_itself():
    rocm_accel.enable(anywhere=True, rope="host")
    mask = masks_of(build("llama"), lambda model: model(**batch("right")))[0]

    def attend(mask):
        sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=mask)
        return results_and_gradients(sdpa, torch.randn(3, 3, 2, LENGTH, 8, generator=torch.manual_seed(0)))

    assert isinstance(mask, LazyMask)
    assert all(map(torch.equal, attend(mask), attend(mask.clone())))


@pytest.mark.parametrize(
    ("form", "options", "leaks"),
    [
        ("packed", {"use_cache": True}, True),
        ("packed", {"use_cache": False, "attention_mask": torch.ones(3, LENGTH)}, True),
        (
            "packed",
            {"use_cache": False, "attention_mask": torch.arange(LENGTH).expand(3, -1) < LENGTH - 1},
            True,
        ),
        (
            "packed",
            {"use_cache": False, "attention_mask": torch.ones(3, 1, LENGTH, LENGTH).tril().bool()},
            True,
        ),
        ("packed", {"use_cache": False}, False),
        ("left", {}, False),
        ("right", {}, False),
        # How 4.57's generate numbers left padding.
        (
            "left",
            {"position_ids": batch("left")["position_ids"] + 1 - batch("left")["attention_mask"]},
            False,
        ),
    ],
)
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_one_warning_where_documents_see_each_other(monkeypatch, model_type, form, options, leaks):
    monkeypatch.setattr(leak_check, "warned", False)
    rocm_accel.enable(anywhere=True, rope="host")
    model = build(model_type).eval()
    if model_type != "llama" and not IS_V5 and options.get("attention_mask", torch.ones(1)).ndim == 4:
        pytest.skip("there the positions reach neither the mask nor attention")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(**{**batch(form), **options})
    assert sum("looks packed" in str(warning.message) for warning in caught) == leaks


def one_row(*numbers):
    return torch.tensor([numbers])


@pytest.mark.parametrize(
    ("options", "sign"),
    [
        ({"position_ids": one_row(1, 2, 3, 1, 2, 3)}, "position_ids"),
        ({"position_ids": one_row(2, 3, 2, 2, 3, 4)}, "position_ids"),
        ({"position_ids": one_row(7, 8, 9, 0, 1, 2)}, "position_ids"),
        ({"seq_idx": one_row(0, 0, 1, 1, 1, 1).int()}, "seq_idx"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 6]), "use_cache": False}, "cu_seq_lens_q"),
        ({"attention_mask": one_row(1, 1, 2, 2, 2, 0)}, "attention_mask"),
        ({"position_ids": one_row(1, 2, 3, 1, 2, 3), "use_cache": False}, None),
        (
            {
                "position_ids": one_row(0, 1, 0, 1, 2, 3),
                "seq_idx": one_row(0, 0, 1, 1, 1, 1),
                "use_cache": False,
            },
            None,
        ),
        ({"position_ids": one_row(0, 1, 2, 3, 0, 0)}, None),
        ({"position_ids": one_row(0, 1, 2, 3, 0, 1), "attention_mask": one_row(1, 1, 1, 1, 0, 0)}, None),
        ({"cu_seq_lens_q": torch.tensor([0, 6])}, None),
    ],
)
def test_the_warning_knows_every_way_to_state_packing(monkeypatch, options, sign):
    monkeypatch.setattr(leak_check, "warned", False)
    rocm_accel.enable(anywhere=True, rope="host")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build("llama")(one_row(3, 4, 5, 6, 7, 8), **options)
    assert re.findall(r"packed \(by its (\w+)", str([w.message for w in caught])) == [sign] * bool(sign)


@pytest.mark.parametrize("implementation", ["eager", "flash_attention_2"])
def test_other_attention_implementations_get_the_warning_too(monkeypatch, implementation):
    monkeypatch.setattr(leak_check, "warned", False)
    rocm_accel.enable(anywhere=True, rope="host")
    model = build("llama", num_hidden_layers=0)
    model.config._attn_implementation_internal = implementation
    tokens, positions = one_row(3, 4, 5, 6, 7), one_row(1, 2, 1, 2, 0)
    with pytest.warns(RuntimeWarning, match="looks packed"):
        model(tokens, position_ids=positions, attention_mask=positions > 0, use_cache=False)


@pytest.mark.parametrize("form", ["left", "packed"])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.filterwarnings("ignore:.*looks packed")
def test_a_forward_pass_waits_for_the_device_once(monkeypatch, waits, routes, form, use_cache):
    """With two types of layer, and so two masks, and the look for leaking documents."""
    monkeypatch.setattr(leak_check, "warned", False)
    model = build("gemma3_text", num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2)

    def other_waits():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(**batch(form), use_cache=use_cache)
        return sum(event.name in ("aten::item", "aten::nonzero") for event in profile.events())

    stock = other_waits()
    rocm_accel.enable(anywhere=True, rope="torch")
    model(**batch(form), use_cache=False)
    waits.clear()
    assert (other_waits(), len(waits)) == (stock, 1)
    assert routes.calls("attention") == {"torch": 8}


def test_nothing_waits_or_is_vetted_during_capture(monkeypatch, waits, routes, unvetted):
    model, inputs = build("mistral"), batch("left")
    stock = model(**inputs).logits.detach()
    rocm_accel.enable(anywhere=True, rope="torch")
    with monkeypatch.context() as capturing:
        capturing.setattr(devices, "is_stream_capturing", lambda device: True)
        assert_near([model(**inputs).logits.detach()], [stock], 1e-5)
    assert (waits, routes.backends("rope"), routes.backends("attention")) == ([], {"host"}, {"host"})
    assert "during graph capture" in routes.reasons("attention")
    routes.reset()
    model(**inputs)
    assert routes.calls("rope") == routes.calls("attention") == {"torch": 2}


@needs_gpu
def test_a_captured_graph_follows_new_padding(enable, routes):
    model, inputs = build("mistral", "cuda").model.eval(), batch("left", "cuda")
    later = batch("right", "cuda")
    with torch.no_grad():
        stock = model(**later, use_cache=False)[0]
        enable()
        model(**inputs, use_cache=False)
        routes.reset()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = model(**inputs, use_cache=False)[0]
    for name, tensor in inputs.items():
        tensor.copy_(later[name])
    graph.replay()
    assert_near([out], [stock], 1e-4)
    assert "host" not in routes.backends("rope")


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"] if IS_V5 else ["llama"])
@routes_when_compiled
def test_compiled_static_cache_generate(device, enable, routes, model_type):
    stock, _ = models.generate(build(model_type, device), batch("left", device))
    enable()
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=model_type == "llama", backend="aot_eager", mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "disable_compile": False, "compile_config": config}
    assert torch.equal(models.generate(build(model_type, device), batch("left", device), **options)[0], stock)
    assert routes.calls("attention") == {ATTENTION: 12}

"""Whole models on our own attention kernel, which a Radeon without AITER and AOTriton gets by default."""

import copy
import inspect
from itertools import product

import pytest
import torch
import transformers
from torch.nn.modules.module import register_module_forward_hook
from transformers import masking_utils

import rocm_accel
from rocm_accel.libraries import triton_runtime
from rocm_accel.ops.attention import mask as mask_module
from rocm_accel.ops.attention.backends import triton_launch
from rocm_accel.routing import vetting
from tests.adapters.transformers.models import (
    DECODERS,
    LENGTH,
    MIMO,
    VOCABULARY,
    WINDOW,
    batch,
    build,
    generate,
    logits_and_gradients,
)
from tests.doubles.rocm import Build
from tests.support import error, needs_gpu, routes_when_compiled

pytest.importorskip("triton")
pytestmark = [pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")]
ONLY_ATTENTION = dict.fromkeys(("rope", "norm", "glu", "experts", "loss"), "host")
OPTIONS = {
    "gemma2": {**DECODERS["gemma3_text"], "attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 16},
    "llama4_text": {
        **{"attention_chunk_size": 4, "no_rope_layers": [1, 0], "head_dim": 16},
        **{"intermediate_size_mlp": 32, "moe_layers": []},
    },
    "mimo_v2_flash": MIMO,
    # Half precision would send some tokens to other experts.
    "gpt_oss": {"experts_implementation": "eager"},
}


@pytest.fixture(autouse=True)
def _gemma2_without_sdpa(monkeypatch):
    """Older releases of transformers give it to SDPA, without its cap."""
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", False)


@pytest.fixture
def radeon(request, monkeypatch, device, own_attention, least_keys):
    """A CPU plays a gfx1101, for which torch offers no AOTriton. A GPU stays what it is."""
    least_keys(0)
    if device.type == "cpu":
        double = request.getfixturevalue("rocm")(Build((2, 13), (0, 12, 0), "gfx1101"))
        double.selector_accepts = False
        monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda params: False)
        monkeypatch.setattr(triton_runtime, "target", lambda device: triton_runtime.Target("gfx1101", 32, 30))
    rocm_accel.enable(anywhere=device.type != "cpu", **ONLY_ATTENTION)


@pytest.fixture
def trusted(monkeypatch, radeon):
    """The tests of training show that vetting passes."""
    monkeypatch.setattr(vetting, "verdict", lambda *_: None)


def assert_like_stock(run, model):
    """In half precision, ours may be twice as far from stock in fp32 as stock itself is."""
    in_fp32 = copy.deepcopy(model.half()).float()
    ours = run(model)
    rocm_accel.disable()
    stock, exact = run(model), run(in_fp32)
    for number, (actual, baseline, wanted) in enumerate(zip(ours, stock, exact, strict=True)):
        last_places = 4 * torch.finfo(torch.float16).eps * float(wanted.abs().max())
        assert error(actual, wanted) <= 2 * error(baseline, wanted) + last_places, f"result {number}"


def tiny(model_type, device, **options):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the model")
    return build(model_type, device, **OPTIONS.get(model_type, {}), **options)


@pytest.mark.parametrize(
    ("model_type", "form"),
    [
        *(("llama", form) for form in ("plain", "left", "right", "holes", "packed")),
        *(("gpt_oss", form) for form in ("plain", "left", "holes")),
        *(("gemma2", form) for form in ("plain", "left", "right", "packed")),
        ("llama4_text", "left"),
        *(("mimo_v2_flash", form) for form in ("plain", "left", "holes")),
    ],
)
@pytest.mark.once
def test_training(device, radeon, routes, model_type, form):
    assert_like_stock(
        lambda model: logits_and_gradients(model, batch(form, device)), tiny(model_type, device)
    )
    # On a GPU, SDPA has a flash kernel for a call without a mask.
    is_fused = device.type == "cuda" and (model_type, form) == ("llama", "plain")
    assert routes.calls("attention") == {"host" if is_fused else "triton": 2}


@pytest.mark.parametrize(("model_type", "option"), [("gpt_oss", "softcap"), ("gemma2", "s_aux")])
def test_an_option_that_the_model_ignores_is_not_applied(device, radeon, routes, model_type, option):
    stray = {option: 0.1 if option == "softcap" else torch.ones(4, device=device)}
    tiny(model_type, device, dtype=torch.float16)(**batch("left", device), **stray)
    assert routes.calls("attention") == {"host": 2}


def with_images(family, device):
    text = {**build("gemma3_text").config.to_dict(), "sliding_window": WINDOW}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    if family == "gemma3":
        vision |= {"image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=VOCABULARY - 1
        )
        model = transformers.Gemma3ForConditionalGeneration(config)
        # It starts as zeros, which would make every image the same.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
        return model.to(device)
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    text = {
        name: text[name]
        for name in (*sizes, "num_key_value_heads", "head_dim", "sliding_window", "layer_types")
    }
    text |= {
        "global_head_dim": 512,
        "use_bidirectional_attention": "vision",
        "hidden_size_per_layer_input": 0,
    }
    vision |= {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, image_token_id=VOCABULARY - 1)
    return transformers.Gemma4ForConditionalGeneration(config).to(device)


@pytest.mark.parametrize(
    ("family", "form"), [("gemma3", "left"), ("gemma3", "right"), ("gemma3", "packed"), ("gemma4", "right")]
)
def test_training_with_an_image(device, radeon, routes, family, form):
    if family == "gemma4" and not hasattr(transformers, "Gemma4Config"):
        pytest.skip("from transformers 5")
    inputs = batch(form, device)
    is_image = torch.zeros(3, LENGTH, dtype=torch.bool, device=device)
    # This is longer than the window, which the two families let limit an image in different ways.
    is_image[0, 3:11] = is_image[2, 8:12] = True
    inputs["input_ids"] = inputs["input_ids"].clamp(max=VOCABULARY - 2).masked_fill(is_image, VOCABULARY - 1)
    inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = is_image.long()
    pixels = torch.rand((3, 3, 8, 8) if family == "gemma3" else (3, 16, 12), device=device).half()
    if family == "gemma4":
        inputs["image_position_ids"] = torch.cartesian_prod(*[torch.arange(4, device=device)] * 2).repeat(
            3, 1, 1
        )

    def run(model):
        return logits_and_gradients(model, {**inputs, "pixel_values": pixels.to(model.dtype)})

    assert_like_stock(run, with_images(family, device))
    if form != "packed":
        assert routes.calls("attention")["triton"] >= 2
        assert "Gemma" not in routes.reasons("attention").replace("Gemma4Vision", "")


@pytest.mark.parametrize(
    ("model_type", "cache"),
    [*product(("mistral", "gpt_oss", "llama4_text"), ("dynamic", "static"))],
)
def test_generation(device, trusted, routes, model_type, cache):
    builders = masking_utils.create_masks_for_generate, masking_utils.create_chunked_causal_mask
    passes_blocks, takes_blocks = ("block_sequence_ids" in inspect.signature(f).parameters for f in builders)
    if (model_type, cache) == ("llama4_text", "static") and passes_blocks and not takes_blocks:
        pytest.skip("this version of transformers raises TypeError for it")

    def follow_script(so_far, scores):
        return scores.index_fill(1, torch.tensor([so_far.shape[1]], device=device), torch.inf)

    options = {"cache_implementation": cache, "logits_processor": [follow_script], "max_new_tokens": 3}
    assert_like_stock(
        lambda model: generate(model, batch("left", device), **options)[1:], tiny(model_type, device)
    )
    assert routes.calls("attention") == {"triton": 6}


def test_a_pass_makes_one_table_and_one_launch_for_each_layer(device, trusted, monkeypatch):
    events = []
    for owner, name in ((mask_module.Mask, "ranges"), (mask_module, "schedule_of"), (triton_launch, "merge")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *xs, f=original, name=name: events.append(name) or f(*xs))
    model = tiny("llama", device, dtype=torch.float16, num_hidden_layers=3)
    model.gradient_checkpointing_enable()
    logits_and_gradients(model.train(), batch("right", device))
    assert events == ["ranges"]


@pytest.mark.parametrize("form", ["packed", "left"])
def test_flash_attention_by_name_keeps_the_soft_cap(device, trusted, routes, form):
    model = tiny("gemma2", device, dtype=torch.float16, attn_implementation="flash_attention_2")
    inputs = batch(form, device)
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    ours = model(**inputs, use_cache=False).logits[real]
    assert routes.calls("attention") == {"triton": 2}
    rocm_accel.disable()
    eager = tiny("gemma2", device, dtype=torch.float16, attn_implementation="eager")
    stock, exact = (
        eager.to(dtype)(**inputs, use_cache=False).logits[real] for dtype in (torch.half, torch.float)
    )
    assert error(ours, exact) <= 2 * error(stock, exact)


@pytest.mark.parametrize(
    ("model_type", "form"), [("mistral", "packed"), ("gemma2", "left"), ("mimo_v2_flash", "left")]
)
@pytest.mark.parametrize("by_layer", [False, True])
@routes_when_compiled
@pytest.mark.once
def test_compiled_attention_never_reads_the_mask(
    device, trusted, fresh_compiler, routes, model_type, form, by_layer
):
    model, read = tiny(model_type, device, dtype=torch.float16), []

    def note_ops(graph, inputs):
        read.extend(str(node.target) for node in graph.graph.nodes if "rocm_accel" in str(node.target))
        return graph

    eager = logits_and_gradients(model, batch(form, device))
    routes.reset()
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=note_ops)
    for part in model.model.layers if by_layer else [model]:
        part.compile(backend=backend)
    for actual, wanted in zip(logits_and_gradients(model, batch(form, device)), eager, strict=True):
        torch.testing.assert_close(actual, wanted, atol=0.01 * float(wanted.abs().max()), rtol=0)
    assert routes.calls("attention") == {"triton": 2}
    assert {name.split(".")[1] for name in read} == {
        "mask_ranges",
        "ranged_attention",
        "ranged_attention_backward",
    }


@routes_when_compiled
@pytest.mark.once
def test_a_soft_cap_may_be_symbolic(device, trusted, fresh_compiler, routes):
    model = tiny("gemma2", device, dtype=torch.float16)
    torch.compile(model, backend="eager", dynamic=True, fullgraph=True)(
        **batch("left", device), use_cache=False
    )
    assert routes.calls("attention") == {"triton": 2}


@pytest.mark.parametrize("how", ["compiled", "global"])
@pytest.mark.once
def test_a_hook_still_gets_eager_attentions_weights(device, trusted, fresh_compiler, how):
    model, weights = tiny("gemma2", device, dtype=torch.float16), []
    layer = model.model.layers[0].self_attn

    def keep_weights(module, inputs, outputs):
        if module is layer:
            weights.append(outputs[1])

    register = layer.register_forward_hook if how == "compiled" else register_module_forward_hook
    with register(keep_weights):
        run = torch.compile(model, backend="eager") if how == "compiled" else model
        run(**batch("left", device), use_cache=False)
    assert weights[0].shape == (3, 4, LENGTH, LENGTH)


@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
def test_unpad(device, trusted, routes, model_type):
    inputs = batch("right", device)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)

    def run(model):
        loss = model(**inputs, labels=labels, use_cache=False).loss
        return [loss.detach(), *torch.autograd.grad(loss, [*model.parameters()])]

    rocm_accel.enable(anywhere=True, unpad=True, **ONLY_ATTENTION)
    assert_like_stock(run, tiny(model_type, device))
    assert (routes.calls("unpad"), routes.backends("attention")) == ({"packed": 1}, {"triton"})


@needs_gpu
@pytest.mark.parametrize("form", ["left", "packed"])
@torch.no_grad()
def test_a_captured_model_follows_a_new_mask(device, radeon, routes, form):
    model, inputs = tiny("mistral", device, dtype=torch.float16), batch(form, device)
    model(**inputs, use_cache=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = model(**inputs, use_cache=False).logits
    for tensor in inputs.values():
        tensor.copy_(tensor.roll(1, 0))
    graph.replay()
    assert torch.equal(replayed, model(**inputs, use_cache=False).logits)
    assert routes.calls("attention") == {"triton": 6}

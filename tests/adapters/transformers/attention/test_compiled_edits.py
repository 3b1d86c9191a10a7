"""A mask that compiled code edits, or takes a view of."""

import pytest
import torch
import torch._inductor.config
from transformers.masking_utils import create_causal_mask

from tests.adapters.transformers import models
from tests.adapters.transformers.models import IS_V5, LENGTH, batch, build, without_mlps
from tests.support import assert_near, routes_when_compiled

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def edit_by_a_method(module, args, kwargs):
    kwargs["attention_mask"].logical_and_(torch.arange(LENGTH) != 4)


def edit_a_view(module, args, kwargs):
    kwargs["attention_mask"].select(-1, 4).fill_(False)


def edit_an_alias(module, args, kwargs):
    kwargs["attention_mask"].detach().select(-1, 4).fill_(False)


def edit_after_a_break(module, args, kwargs):
    view = kwargs["attention_mask"].select(-1, 4)
    torch._dynamo.graph_break()
    view.fill_(False)


def edit(module, args, kwargs):
    kwargs["attention_mask"][:, :, :, 4] = False


def edit_its_data(module, args, kwargs):
    mask = kwargs["attention_mask"]
    mask.data.select(-1, 4).fill_(False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def edit_in_a_list(module, args, kwargs):
    mask = kwargs["attention_mask"]
    torch._foreach_mul_([mask], [torch.arange(LENGTH).expand(mask.shape) != 4])


# AOTAutograd cannot trace an edit of Llama's mask, which is boolean and expanded, even without us.
@pytest.mark.parametrize(("model_type", "backend"), [("llama", "eager"), ("gpt_oss", "aot_eager")])
@pytest.mark.once
@routes_when_compiled
def test_an_edit_that_leaves_the_version_alone_is_honoured(enable, routes, model_type, backend):
    def edited():
        model = without_mlps(model_type)
        for layer in model.model.layers:
            layer.register_forward_pre_hook(edit_its_data, with_kwargs=True)
        return model

    stock = models.logits_and_gradients(edited(), batch("right"))
    enable()
    fast = torch.compile(edited(), backend=backend, fullgraph=True)
    assert_near(models.logits_and_gradients(fast, batch("right")), stock, 1e-4)
    assert routes.calls("attention") == {"host": 2}
    assert "edited" in routes.reasons("attention")


@pytest.mark.once
@routes_when_compiled
def test_an_edit_in_an_earlier_graph_is_honoured(enable, routes, recorder):
    """The next graph gets a new tensor, whose version shows no edit."""

    def step(model, wrap):
        def attend(x):
            extra = {} if IS_V5 else {"cache_position": torch.arange(LENGTH)}
            mask = create_causal_mask(model.config, x, padding, past_key_values=None, **extra)
            mask[..., 4] = -1e9
            torch._dynamo.graph_break()
            return model.layers[1].self_attn(x, model.rotary_emb(x, positions), mask)[0]

        with torch.no_grad():
            return [wrap(attend)(model.embed_tokens(tokens))]

    tokens, padding, positions = batch("right").values()
    stock = step(build("gpt_oss").model, lambda attend: attend)
    enable()
    assert_near(step(build("gpt_oss").model, torch.compile(backend=recorder.backend)), stock, 1e-5)
    assert (recorder.count("masked_attention"), routes.backends("attention")) == (0, {"host"})
    assert "before a graph break" in routes.reasons("attention")


@pytest.mark.parametrize("how", ["in the graph", "before a break", "outside"])
@pytest.mark.once
def test_an_edited_mask_is_honoured(enable, routes, how):
    model, inputs = build("llama", num_hidden_layers=1).model, batch("right")
    layer = model.layers[0]
    layer.register_forward_pre_hook(edit, with_kwargs=True)
    if how == "before a break":
        layer.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    with torch.no_grad():
        stock = model(**inputs, use_cache=False)[0]
        enable()
        (layer.self_attn if how == "outside" else model).compile(backend="eager")
        assert_near([model(**inputs, use_cache=False)[0]], [stock], 1e-5)
    assert routes.backends("attention") == {"host"}


@pytest.mark.once
@pytest.mark.parametrize(
    "edit",
    [edit, edit_by_a_method, edit_a_view, edit_an_alias, edit_after_a_break, edit_its_data, edit_in_a_list],
)
def test_a_compiled_layer_s_edit_reaches_later_layers(enable, recorder, edit):
    model, inputs = build("llama").model, batch("right")
    model.layers[0].self_attn.register_forward_pre_hook(edit, with_kwargs=True)
    with torch.no_grad():
        stock = model(**inputs, use_cache=False)[0]
        enable()
        model.layers[0].compile(backend=recorder.backend)
        assert_near([model(**inputs, use_cache=False)[0]], [stock], 1e-5)


@pytest.mark.once
def test_a_view_of_the_mask_is_passed_into_a_graph(enable, routes, recorder):
    def slice_the_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].narrow(-1, 0, LENGTH)}

    model, inputs = build("llama", num_hidden_layers=1).model, batch("right")
    model.layers[0].register_forward_pre_hook(slice_the_mask, with_kwargs=True)
    with torch.no_grad():
        stock = model(**inputs, use_cache=False)[0]
        enable()
        model.layers[0].self_attn.compile(backend=recorder.backend, fullgraph=True)
        assert_near([model(**inputs, use_cache=False)[0]], [stock], 1e-5)
    assert "its mask is dense" in routes.reasons("attention")


@pytest.mark.once
def test_a_view_that_is_only_read_breaks_no_graph(enable, recorder):
    def scale_by_a_view(module, args, kwargs, result):
        return result[0] * kwargs["attention_mask"][:, 0, -1, :, None], None

    model, inputs = build("llama", num_hidden_layers=1).model, batch("right")
    model.layers[0].self_attn.register_forward_hook(scale_by_a_view, with_kwargs=True)
    with torch.no_grad():
        stock = model(**inputs, use_cache=False)[0]
        enable()
        model.layers[0].compile(backend=recorder.backend, fullgraph=True)
        assert_near([model(**inputs, use_cache=False)[0]], [stock], 1e-5)
    assert recorder.count("masked_attention") == 1

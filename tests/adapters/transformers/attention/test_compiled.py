"""transformers models under ``torch.compile``."""

import inspect
import types

import pytest
import torch
import torch._inductor.config

from rocm_accel.ops.attention.backends.pytorch import TorchAttention
from rocm_accel.reporting.reasons import unsupported
from rocm_accel.system import devices
from tests.adapters.transformers import models
from tests.adapters.transformers.models import IS_V5, LENGTH, batch, build, without_mlps
from tests.compile_fixtures import Recorder
from tests.support import ATTENTION, assert_near, needs_gpu, routes_when_compiled

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled(model, recorder, **options):
    return torch.compile(model, backend=recorder.backend, **{"fullgraph": True, **options})


@pytest.mark.parametrize(
    ("model_type", "form"),
    [
        ("llama", "packed"),
        ("gemma3_text", "right"),
        ("deepseek_v3", "left"),
        *[("modernbert", "right")] * IS_V5,
    ],
)
@routes_when_compiled
def test_one_graph_with_our_op_and_no_dense_mask(device, enable, routes, recorder, model_type, form):
    model, inputs = build(model_type, device), batch(form, device)
    stock = models.logits_and_gradients(model, inputs)
    enable(strict=True)
    assert_near(models.logits_and_gradients(compiled(model, recorder), inputs), stock, 1e-4)
    assert routes.calls("attention") == {ATTENTION: 2}
    assert (len(recorder.forward), recorder.count("masked_attention")) == (1, 2)
    assert not [shape for shape in recorder.shapes() if shape[-2:] == (LENGTH, LENGTH)]


@routes_when_compiled
def test_a_helper_that_changes_after_compiling_is_followed(device, enable, routes, recorder, monkeypatch):
    from transformers.integrations import sdpa_attention

    model, inputs, repeat = build("llama", device), batch("left", device), sdpa_attention.repeat_kv
    stock = {}
    for helper in (lambda x, count: repeat(x, count) * 2, repeat):
        monkeypatch.setattr(sdpa_attention, "repeat_kv", helper)
        stock[helper] = models.logits_and_gradients(model, inputs)
    enable()
    fast = compiled(model, recorder)
    for helper in (repeat, *stock):
        monkeypatch.setattr(sdpa_attention, "repeat_kv", helper)
        routes.reset()
        assert_near(models.logits_and_gradients(fast, inputs), stock[helper], 1e-4)
        assert routes.backends("attention") == {ATTENTION if helper is repeat else "host"}
    assert len(recorder.forward) == 2


def test_a_function_mode_sees_the_host_s_attention(device, enable, routes):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            return out * 2 if function is torch.nn.functional.scaled_dot_product_attention else out

    model, inputs = build("llama", device, num_hidden_layers=1), batch("left", device)

    def logits():
        torch.compiler.reset()
        return torch.compile(model, backend="eager", fullgraph=True)(**inputs, use_cache=False).logits

    # The standard is compiled too: torch's compiler applies such a mode again when its graph runs.
    with torch.no_grad(), Doubling():
        stock = logits()
        enable()
        assert_near([logits()], [stock], 1e-4)
    assert routes.backends("attention") == {"host"}


@pytest.mark.once
# Scalar C++ compiles in half the time.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_inductor_with_dynamic_shapes_checkpointing_and_new_lengths(device, enable, routes):
    model = build("mistral", device, num_hidden_layers=1).model.train()
    model.layers[0].mlp = torch.nn.Identity()
    # With the kernels library installed, the host's own layers have a side effect that checkpoints reject.
    attention = model.layers[0].self_attn
    attention.forward = types.MethodType(inspect.unwrap(type(attention).forward), attention)
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def step(model, lengths):
        positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
        embeddings = torch.randn(1, sum(lengths), 64, generator=torch.Generator().manual_seed(0)).to(device)
        out = model(inputs_embeds=embeddings.requires_grad_(), position_ids=positions, use_cache=False)[0]
        leaves = [embeddings, *model.layers[0].self_attn.parameters()]
        return [out.detach(), *torch.autograd.grad(out, leaves, embeddings.detach().flip(1))]

    batches = [(9, 7), (3, 20, 1), (31,)]
    stock = [step(model, lengths) for lengths in batches]
    enable(strict=True)
    fast = torch.compile(model, fullgraph=True, dynamic=True)
    for number, lengths in enumerate(batches):
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            assert_near(step(fast, lengths), stock[number], 1e-4)
    assert routes.calls("attention") == {ATTENTION: 2 * len(batches)}


@needs_gpu
def test_cuda_graphs_follow_new_padding(device, enable, routes):
    model = build("mistral", device, num_hidden_layers=1)
    forms = ("left", "left", "left", "right", "holes", "left")
    stock = [models.logits_and_gradients(model, batch(form, device)) for form in forms]
    enable()
    fast = torch.compile(model, mode="reduce-overhead")
    for form, expected in zip(forms, stock, strict=True):
        torch.compiler.cudagraph_mark_step_begin()
        assert_near(models.logits_and_gradients(fast, batch(form, device)), expected, 1e-4)
    assert routes.calls("attention") == {ATTENTION: 5, "host": 1}


@pytest.mark.once
def test_changing_lengths_recompile_no_more_than_stock(device, enable, routes, least_keys):
    model, graphs = build("mistral", device, num_hidden_layers=1), []
    # The lengths lie on both sides of the size from which routing pays.
    least_keys(8)
    for turn_on in (lambda: None, enable):
        turn_on()
        torch.compiler.reset()
        fast = compiled(model, recorder := Recorder())
        for length in (16, 24, 5, 40, 3):
            tokens = torch.ones(2, length, dtype=torch.long, device=device)
            with torch.no_grad():
                fast(tokens, attention_mask=tokens.triu(), use_cache=False)
        graphs.append(len(recorder.forward))
    assert graphs[1] <= graphs[0]
    assert routes.calls("attention") == {ATTENTION: 5}


@pytest.mark.parametrize("model_type", ["gemma3_text", pytest.param("gpt_oss", marks=pytest.mark.once)])
@routes_when_compiled
def test_modules_compiled_one_by_one_share_one_wait(device, enable, routes, recorder, waits, model_type):
    inputs = batch("left", device)
    stock = models.logits_and_gradients(build(model_type, device), inputs)
    enable(strict=True)
    model = build(model_type, device)
    for layer in model.model.layers:
        layer.self_attn.compile(backend=recorder.backend, fullgraph=True, dynamic=model_type == "gpt_oss")
    models.logits_and_gradients(model, inputs)
    routes.reset()
    waits.clear()
    assert_near(models.logits_and_gradients(model, inputs), stock, 1e-4)
    assert (routes.calls("attention"), len(waits)) == ({ATTENTION: 2}, 1)


@pytest.mark.once
def test_a_mask_without_a_plan_or_a_back_end_falls_back_inside_the_op(
    device, enable, routes, recorder, monkeypatch
):
    model = build("mistral", device, num_hidden_layers=1)
    stock = {form: models.logits_and_gradients(model, batch(form, device)) for form in ("holes", "left")}
    enable()
    fast = compiled(model, recorder)
    assert_near(models.logits_and_gradients(fast, batch("holes", device)), stock["holes"], 1e-4)
    assert "padding with holes" in routes.reasons("attention")
    monkeypatch.setattr(TorchAttention, "check_call", lambda self, call: unsupported("not today"))
    assert_near(models.logits_and_gradients(fast, batch("left", device)), stock["left"], 1e-4)
    assert (routes.calls("attention"), len(recorder.forward)) == ({"host": 2}, 1)


@pytest.mark.once
@routes_when_compiled
def test_sinks_compiled_whole_leave_no_dense_mask(enable, routes, recorder):
    stock = models.logits_and_gradients(without_mlps("gpt_oss"), batch("left"))
    enable()
    fast = compiled(without_mlps("gpt_oss"), recorder)
    assert_near(models.logits_and_gradients(fast, batch("left")), stock, 1e-4)
    assert routes.calls("attention") == {"torch": 2}
    assert not [shape for shape in recorder.shapes() if shape[-2:] == (LENGTH, LENGTH)]


@routes_when_compiled
def test_the_host_s_code_reads_a_lazy_mask_in_a_compiled_layer(device, enable, routes, recorder):
    """In transformers 4.57 that code takes a view of the mask."""
    model, inputs = build("llama", device, num_hidden_layers=1), batch("right", device)
    stock = models.logits_and_gradients(model, inputs)
    enable()
    model.model.layers[0].self_attn.compile(backend=recorder.backend, fullgraph=True, dynamic=True)
    assert_near(models.logits_and_gradients(model, inputs, unknown_option=1), stock, 1e-4)
    assert (routes.backends("attention"), len(recorder.forward)) == ({"host"}, 1)


@pytest.mark.once
@pytest.mark.skipif(devices.torch_release() < (2, 13), reason="SDPA itself looks at them")
def test_sizes_that_the_compiler_must_not_look_at(enable, routes, recorder):
    model, inputs = build("llama", num_hidden_layers=1).model, batch("right")
    del inputs["position_ids"]
    with torch.no_grad():
        stock = model(**inputs, use_cache=False)[0]
        for tensor in inputs.values():
            torch._dynamo.decorators.mark_unbacked(tensor, 0)
        enable()
        assert_near([compiled(model, recorder)(**inputs, use_cache=False)[0]], [stock], 1e-5)
    assert "not known while tracing" in routes.reasons("attention")


@pytest.mark.parametrize(
    ("options", "changes", "reason"),
    [
        ({"anywhere": False}, {}, "is not an AMD GPU"),
        ({"attention": "aotriton-v3"}, {}, "aotriton-v3: needs an AMD GPU"),
        ({}, {"attention_dropout": 0.5}, "it has dropout"),
    ],
)
@pytest.mark.once
def test_what_is_not_routed_keeps_the_host_s_graph(enable, routes, recorder, options, changes, reason):
    enable(**options)
    with torch.no_grad():
        compiled(build("llama", num_hidden_layers=1, **changes).train(), recorder)(
            **batch("packed"), use_cache=False
        )
    assert (recorder.count("rocm_accel"), routes.backends("attention")) == (0, {"host"})
    assert reason in routes.reasons("attention")


@pytest.mark.once
def test_other_settings_trace_anew_and_autocast_applies(enable, routes, recorder):
    model, inputs = build("llama", num_hidden_layers=1).model, batch("packed")
    fast = compiled(model, recorder)
    with torch.inference_mode(), torch.autocast("cpu"):
        stock = model(**inputs, use_cache=False)[0]
        for change, backend in (
            (lambda: enable(anywhere=False), "host"),
            (enable, "torch"),
            (enable, "torch"),
        ):
            change()
            routes.reset()
            assert_near([fast(**inputs, use_cache=False)[0]], [stock], 0.05)
            assert routes.calls("attention") == {backend: 1}
    assert len(recorder.forward) == 2


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.once
def test_an_exported_program_has_no_trace_of_us(enable, strict):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build("llama", num_hidden_layers=1).model

        def forward(self, tokens, mask):
            return self.model(tokens, attention_mask=mask, use_cache=False)[0]

    enable()
    inputs = batch("left")
    program = torch.export.export(Wrapper(), (inputs["input_ids"], inputs["attention_mask"]), strict=strict)
    targets = " ".join(str(node.target) for node in program.graph.nodes)
    assert "scaled_dot_product_attention" in targets
    assert "rocm_accel" not in targets


@pytest.mark.once
def test_tracing_tries_no_kernel(enable, unvetted, monkeypatch):
    monkeypatch.setattr(TorchAttention, "launcher", lambda *_: pytest.fail("a kernel ran"))
    enable()
    graphs = []

    def stop(graph, inputs):
        graphs.append(graph.code)
        raise StopIteration

    with pytest.raises(Exception, match="StopIteration"):
        torch.compile(build("llama"), backend=stop)(**batch("packed"), use_cache=False)
    assert "masked_attention" in graphs[0]

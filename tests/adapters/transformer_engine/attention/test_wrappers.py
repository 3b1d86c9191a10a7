"""``DotProductAttention`` on our back ends."""

import inspect

import pytest
import torch
import transformer_engine
from packaging.version import Version
from transformer_engine.pytorch.cpp_extensions import fused_attn

import rocm_accel
from rocm_accel import registry
from rocm_accel.adapters.transformer_engine import locations
from rocm_accel.reporting.reasons import unsupported
from tests.adapters.transformer_engine.layers import HEAD_DIM, HEADS, Case, assert_rounding_only
from tests.support import ATTENTION, assert_as_accurate, needs_gpu, results_and_gradients

SAME = ((12, 5, 8), (12, 5, 8))
UNEQUAL = ((12, 3, 7), (6, 12, 7))
#: What the fork's AOTriton path refuses, and TE's unfused path runs.
UNFUSED = {
    "grouped": Case(),
    "sbhd in bf16": Case("sbhd", dtype=torch.bfloat16),
    "window": Case(key_heads=4, window=(3, 0)),
    "band": Case("sbhd", "no_mask", window=(2, 3), keys=17),
    "band from the top left": Case(mask="no_mask", window=(2, 3), keys=17, bottom_right_diagonal=False),
    "top left": Case(key_heads=4, queries=5),
    "top left, more queries": Case("sbhd", keys=5),
    "bottom right": Case(mask="causal_bottom_right", queries=5, window=(4, 0)),
    "one query": Case(mask="causal_bottom_right", queries=1),
    "narrow values": Case(key_heads=4, value_dim=8),
    "padding": Case(mask="padding", lengths=UNEQUAL),
    "sbhd padding": Case("sbhd", "padding_causal", lengths=SAME),
    "even padding": Case("sbhd", "padding_causal", lengths=((7,) * 3, (9,) * 3)),
    "padding from the top left": Case("sbhd", "padding_causal", lengths=UNEQUAL),
    "bias": Case(mask="no_mask", bias=(1, HEADS)),
    "causal bias": Case("sbhd", bias=(3, 1)),
    "pre-scale bias": Case(bias=(3, HEADS), bias_type="pre_scale_bias"),
    "padded bias": Case("sbhd", "padding_causal", lengths=SAME, bias=(1, HEADS)),
    "off by one": Case(softmax="off-by-one"),
    "sinks": Case("sbhd", softmax="learnable", window=(3, 0)),
}
#: Compared with float64 alone: the unfused path lacks these, gives a query that sees no key no zeros, or
#: (with one key) has gradients of exactly zero.
OTHERS = {
    "own key only": Case(window=(0, 0)),
    "queries before the keys": Case(mask="causal_bottom_right", keys=5),
    "queries past the window": Case(keys=5, window=(2, 0)),
    "padded bottom right": Case("sbhd", "padding_causal_bottom_right", lengths=UNEQUAL, window=(4, 0)),
    "padded band": Case(mask="padding", lengths=UNEQUAL, window=(1, 2)),
    "padded sinks and bias": Case(mask="padding", lengths=UNEQUAL, softmax="learnable", bias=(1, 1)),
    "thd": Case("thd", "padding_causal", lengths=SAME),
    "thd with gaps": Case("thd", "padding_causal", lengths=UNEQUAL, gap=2),
    "thd with an empty sequence": Case("thd", "padding", lengths=((4, 0, 6), (5, 3, 0))),
    "thd sinks": Case("thd", "padding_causal", lengths=SAME, window=(2, 0), softmax="learnable", gap=1),
}


@pytest.mark.parametrize("case", UNFUSED.values(), ids=UNFUSED)
def test_a_call_that_te_runs_unfused_is_rescued(case, fork, device, routes):
    inputs, layer = case.inputs(device), case.layer()
    unfused = case.results(inputs, layer)
    rocm_accel.enable(anywhere=True)
    ours = case.results(inputs, layer)
    assert routes.calls("attention") == {ATTENTION: 1}
    exact = case.exact_results(inputs)
    assert_rounding_only(ours, exact, case.dtype)
    assert_as_accurate(ours[:4], unfused[:4], exact[:4])

    rocm_accel.disable()
    assert torch.equal(case.results(inputs, layer)[0], unfused[0])
    assert routes.calls("attention") == {ATTENTION: 1}


@pytest.mark.parametrize("case", OTHERS.values(), ids=OTHERS)
def test_other_rescued_calls_match_float64(case, fork, device, routes):
    rocm_accel.enable(anywhere=True, strict=True)
    case.check(device)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_call_that_te_refuses_is_rescued(fork, device, routes, monkeypatch):
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    rocm_accel.enable(anywhere=True, attention="host")
    with pytest.raises((ValueError, RuntimeError), match="No dot product attention"):
        Case(window=(5, 0)).check(device)
    rocm_accel.enable(anywhere=True)
    Case(window=(5, 0)).check(device)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_what_te_fuses_is_taken_only_by_a_named_back_end(fork, kernel_calls, device, routes):
    case = Case(key_heads=HEADS)
    layer = case.layer()
    for attention, own_calls in ((None, 1), (ATTENTION, 1), (None, 2)):
        rocm_accel.enable(anywhere=True, attention=attention)
        case.check(device, layer)
        assert kernel_calls == {"fused_attn_fwd": own_calls, "fused_attn_bwd": own_calls}
    assert routes.calls("attention") == {"host": 2, ATTENTION: 1}
    assert "its own fused kernel" in routes.reasons("attention")


@pytest.mark.parametrize("recompute", [False, True])
def test_rescued_and_fused_layers_alternate_under_saved_tensor_hooks(
    recompute, fork, kernel_calls, device, routes
):
    cases = [Case(key_heads=HEADS, window=window) for window in ((3, 0), None, (3, 0), None)]
    layers = [case.layer() for case in cases]
    inputs = cases[0].inputs(device)

    def model(*leaves):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            outs = [layer(*leaves, checkpoint_core_attention=recompute) for layer in layers]
        # TE's checkpoint works with backward() only.
        torch.autograd.backward(outs, [torch.ones_like(out) * leaves[0].detach().flatten(-2) for out in outs])
        return [*outs, *(leaf.grad for leaf in leaves)]

    if recompute and device.type == "cpu":
        pytest.skip("TE's checkpoint saves the GPU's random state")
    rocm_accel.enable(anywhere=True)
    ours = model(*(x.clone().requires_grad_() for x in inputs))
    layers = [lambda *leaves, case=case, **_: case.exact(*leaves) for case in cases]
    assert_rounding_only(ours, model(*(x.double().requires_grad_() for x in inputs)))
    assert routes.calls("attention") == {ATTENTION: 2 + 2 * recompute, "host": 2 + 2 * recompute}
    assert kernel_calls["fused_attn_bwd"] == 2


@pytest.mark.parametrize("format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize(("count", "axis"), [(3, -3), (3, -2), (2, -3), (2, -2)])
def test_packed_inputs(format, count, axis, device, routes):
    case = Case(format, "padding_causal", key_heads=HEADS, lengths=SAME)
    separate = case.inputs(device)
    inputs = [*separate[: 3 - count], torch.stack(separate[3 - count :], axis)]
    layer = case.layer()
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    ours = results_and_gradients(lambda *x: case.run(layer, *x[:-1], *x[-1].unbind(axis)), inputs)
    exact = results_and_gradients(lambda *x: case.exact(*x[:-1], *x[-1].unbind(axis)), inputs, torch.float64)
    assert_rounding_only(ours, exact)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_custom_alibi_slopes(fork, device, routes):
    case, slopes = Case(), torch.tensor([0.5, 0.25, 0.125, 1.0], device=device)
    inputs, positions = case.inputs(device), torch.arange(12, device=device)
    bias = -(positions[:, None] - positions).abs() * slopes.double()[None, :, None, None]
    exact = results_and_gradients(lambda *x: Case(bias=(1, HEADS)).exact(*x, bias), inputs, torch.float64)
    rocm_accel.enable(anywhere=True)
    assert_rounding_only(case.results(inputs, core_attention_bias_type="alibi", alibi_slopes=slopes), exact)
    assert routes.calls("attention") == {ATTENTION: 1}


def test_a_padding_mask_is_rescued_only_if_it_pads_on_the_right(fork, device, routes):
    case = Case(mask="padding_causal")
    inputs, layer = case.inputs(device), case.layer()
    right = (torch.arange(12) >= torch.tensor(SAME[0])[:, None]).view(3, 1, 1, 12).to(device)
    stock = case.results(inputs, layer, attention_mask=right.flip(-1))
    exact = Case(mask="padding_causal", lengths=SAME).exact_results(inputs)
    rocm_accel.enable(anywhere=True)
    for _ in range(2):
        assert_rounding_only(case.results(inputs, layer, attention_mask=right), exact)
        assert torch.equal(case.results(inputs, layer, attention_mask=right.flip(-1))[0], stock[0])
    assert routes.calls("attention") == {ATTENTION: 2, "host": 2}
    assert "elsewhere than on the right" in routes.reasons("attention")


@pytest.mark.parametrize(
    ("case", "layer_options", "call_options", "variables", "reason"),
    [
        (Case(), {}, {}, {"NVTE_FUSED_ATTN": "0"}, "NVTE_FUSED_ATTN is 0"),
        (Case(), {}, {}, {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}, "determinism"),
        (Case(dtype=torch.float32), {}, {}, {}, "torch.float32"),
        (Case(), {"attention_dropout": 0.1}, {}, {}, "dropout"),
        (Case(), {"return_max_logit": True}, {}, {}, "return_max_logit"),
        (Case(), {"softcap": 5.0}, {}, {}, "softcap"),
        (Case(), {}, {"core_attention_bias_type": "alibi"}, {}, "alibi"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_rest_stays_with_te(
    case, layer_options, call_options, variables, reason, fork, device, routes, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    inputs, layer = case.inputs(device), case.layer(**layer_options)

    def run():
        torch.manual_seed(1)
        out = layer(*inputs, **call_options)
        return out[0] if isinstance(out, tuple) else out

    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    outs = [run(), run()]
    assert routes.calls("attention") == {"host": 2}
    assert reason in routes.reasons("attention")
    rocm_accel.disable()
    assert all(torch.equal(out, run()) for out in outs)


def test_no_rescue_if_a_kernel_call_has_an_unknown_parameter(fork, device, routes, monkeypatch):
    signature = inspect.signature(fused_attn.fused_attn_bwd)
    extra = inspect.Parameter("temperature", inspect.Parameter.KEYWORD_ONLY, default=1.0)
    longer = signature.replace(parameters=[*signature.parameters.values(), extra])
    monkeypatch.setattr(fused_attn.fused_attn_bwd, "__signature__", longer, raising=False)
    rocm_accel.enable(anywhere=True)
    Case().results(Case().inputs(device))
    assert routes.calls("attention") == {"host": 1}
    assert "temperature" in routes.reasons("attention")


def test_a_call_on_flash_attn_is_taken_only_by_a_named_back_end(monkeypatch):
    utils = locations.home_of("get_attention_backend")
    flash = (True, Version("2.7"), False, None, False, [True, False, True])
    monkeypatch.setattr(utils, "get_attention_backend", lambda attention_params: flash)
    params = utils.AttentionParams(qkv_layout="bshd_bshd_bshd", attn_mask_type="causal")
    rocm_accel.enable(anywhere=True)
    assert utils.get_attention_backend(params) == flash
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    assert utils.get_attention_backend(params)[0::2] == (False, True, False)


def test_deterministic_mode_is_served_if_torch_is_in_it_too(fork, device, routes):
    rocm_accel.enable(anywhere=True)
    torch.use_deterministic_algorithms(True)
    try:
        inputs, layer = Case().inputs(device), Case().layer()
        assert all(map(torch.equal, Case().results(inputs, layer), Case().results(inputs, layer)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert routes.calls("attention") == {ATTENTION: 2}


@needs_gpu
def test_a_rescued_call_is_captured_in_a_graph(fork, device, routes):
    case = Case(window=(3, 0))
    inputs, layer = case.inputs(device), case.layer()
    rocm_accel.enable(anywhere=True)
    layer(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*inputs)
    inputs[0].neg_()
    graph.replay()
    assert_rounding_only([out], case.exact_results(inputs)[:1])
    assert routes.calls("attention") == {ATTENTION: 2}


def test_dropout_is_no_obstacle_in_evaluation(fork, device, routes):
    rocm_accel.enable(anywhere=True)
    Case().check(device, Case().layer(attention_dropout=0.1).eval())
    assert routes.calls("attention") == {ATTENTION: 1}


def test_strict_names_the_obstacle(fork, device):
    rocm_accel.enable(anywhere=True, strict=True)
    with pytest.raises(RuntimeError, match=r"strict(.|\n)*dropout"):
        Case().check(device, Case().layer(attention_dropout=0.1))


@pytest.mark.skipif(bool(torch.version.hip), reason="AMD GPUs are routed")
def test_other_devices_are_left_alone_by_default(fork, device, routes):
    rocm_accel.enable()
    Case().results(Case().inputs(device))
    assert routes.calls("attention") == {"host": 1}
    assert "not an AMD GPU" in routes.reasons("attention")


def test_no_rescue_by_a_back_end_whose_backward_is_wrong(fork, unvetted, device, routes, monkeypatch):
    backend = type(registry.backend("attention", ATTENTION))
    backward = backend.backward
    monkeypatch.setattr(backend, "backward", lambda *args: (g := backward(*args))._replace(key=g.key * 2))
    inputs = Case().inputs(device)
    stock = Case().results(inputs)
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    with pytest.warns(RuntimeWarning, match="key gradient"):
        assert all(map(torch.equal, Case().results(inputs), stock))
    assert routes.calls("attention") == {"host": 1}


@pytest.mark.parametrize("case", [UNFUSED["padded bias"], OTHERS["thd sinks"]], ids=["dense", "thd"])
def test_a_rescue_holds_when_the_back_end_objects_later(case, fork, device, routes, monkeypatch):
    layer = case.layer()
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    case.check(device, layer)
    monkeypatch.setattr(
        type(registry.backend("attention", ATTENTION)), "check_call", lambda *_: unsupported("not today")
    )
    case.check(device, layer)
    assert routes.calls("attention") == {ATTENTION: 1, "host": 1}
    assert "not today" in routes.reasons("attention")


def test_lengths_beyond_the_tensor_are_an_error(fork, device):
    rocm_accel.enable(anywhere=True)
    with pytest.raises(ValueError, match="cu_seqlens_kv gives sequence 1 a length of 13"):
        Case(mask="padding", lengths=(SAME[0], (12, 13, 2))).check(device)


def test_under_torch_compile_the_results_stand(device):
    if device.type == "cpu" and Version(transformer_engine.__version__) < Version("2.21"):
        pytest.skip("the compiler sees that the tensors are not on a GPU")
    case = Case(key_heads=HEADS)
    rocm_accel.enable(anywhere=True, attention=ATTENTION)
    inputs = case.inputs(device)
    out = torch.compile(case.layer(), backend="eager")(*inputs)
    assert out.shape[-1] == HEADS * HEAD_DIM
    assert_rounding_only([out], case.exact_results(inputs)[:1])

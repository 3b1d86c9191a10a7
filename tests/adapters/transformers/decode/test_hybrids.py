"""A step overwrites a hybrid's states, so each step has to count exactly once."""

import functools
import inspect
import sys

import pytest
import torch
import transformers

import rocm_accel
from rocm_accel.adapters.probing.reflection import cells_of, function_of
from rocm_accel.adapters.transformers.attention.loading import is_missing
from rocm_accel.adapters.transformers.decode import states, step_graph
from rocm_accel.libraries import graphs as library
from tests.adapters.transformers.decode.support import (
    CACHE,
    NEW,
    PROMPT,
    assert_same,
    at_step,
    cache_of,
    compare,
    generate,
    prompts,
    replayed,
)
from tests.adapters.transformers.hybrids import MIXTURES, SIZES, hybrid, with_vision
from tests.adapters.transformers.models import IS_V5, VOCABULARY
from tests.support import assert_as_accurate

pytestmark = pytest.mark.skipif(not IS_V5, reason="before transformers 5, hybrids have caches of their own")
RULE = "torch_recurrent_gated_delta_rule"


@pytest.fixture(autouse=True)
def _in_full_precision(monkeypatch):
    """cuDNN's convolutions and fla's products would round to TF32, which is coarser than the tolerance."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")


@pytest.fixture
def qwen(device):
    return hybrid("qwen3_5_text", device)


def with_cache(model, cache, inputs):
    return inputs | {"cache" if "cache" in inspect.signature(model.forward).parameters else CACHE: cache}


@pytest.mark.parametrize("model_type", SIZES)
def test_each_kind_over_two_stages_with_padded_rows(model_type, device):
    model = hybrid(model_type, device)
    routes = compare(lambda: generate(model, prompts(device)))
    # A step without keys or a mask needs no second graph.
    assert replayed(routes) == (NEW - 3 if "mamba" in model_type else NEW - 4)


@pytest.mark.parametrize("model_type", MIXTURES)
def test_a_mixture_of_experts(model_type, device):
    model = hybrid(model_type, device)
    routes = compare(lambda: generate(model, prompts(device), max_new_tokens=5), experts="triton")
    assert (replayed(routes), routes.backends("experts")) == (2, {"triton"})


@pytest.mark.parametrize("has_image", [False, True])
def test_qwen_with_its_vision_tower(device, graphs, has_image):
    model, inputs = with_vision(device), prompts(device, length=8)
    if has_image:
        tokens = torch.tensor([[5, 2, 1, 1, 1, 1, 7, 8]], device=device)
        inputs = {
            "input_ids": tokens,
            "mm_token_type_ids": (tokens == 1).int(),
            "pixel_values": torch.randn(16, 24, generator=torch.Generator().manual_seed(0)).to(device),
            "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
        }
    routes = compare(lambda: [generate(model, inputs, suppress_tokens=[1, 2]) for _ in range(2)][1])
    assert (replayed(routes), len(graphs)) == ((NEW - 4) + (NEW - 1), 2)


@pytest.mark.once
def test_half_precision_on_our_attention(device, routes, own_attention):
    script = torch.randint(VOCABULARY, (2, PROMPT + 8, 1), generator=torch.Generator().manual_seed(0))
    forced = [lambda tokens, scores: scores.scatter(1, script[:, tokens.shape[1]].to(device), 1e4)]

    def logits(dtype):
        model = hybrid("qwen3_5_text", device).half().to(dtype)
        output = generate(model, prompts(device, rows=2), max_new_tokens=8, logits_processor=forced)
        return [torch.stack(output.logits)]

    # The delta rule computes in fp32, whatever the model's dtype.
    host, exact = logits(torch.float16), logits(torch.float32)
    rocm_accel.enable(anywhere=True)
    assert_as_accurate(logits(torch.float16), host, exact)
    assert replayed(routes) == 5
    assert routes.calls("attention")["triton"] >= 5


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "falcon_h1"])
def test_later_calls_leave_earlier_caches_alone(model_type, device, routes, graphs):
    model = hybrid(model_type, device)

    def outputs():
        with torch.inference_mode():
            yield generate(model, prompts(device), max_new_tokens=6)
        yield generate(model, prompts(device, seed=2), max_new_tokens=6, do_sample=True)
        yield generate(model, prompts(device, rows=2, seed=3), max_new_tokens=6)
        yield generate(model, prompts(device, seed=4))

    stock = list(outputs())
    rocm_accel.enable(anywhere=True)
    for ours, wanted in zip(list(outputs()), stock, strict=True):
        assert_same(ours, wanted)
    assert (replayed(routes), len(graphs)) == (3 + 5 + 3 + (NEW - 2), 3)


def test_a_second_turn_advances_the_tensors_of_the_users_cache(qwen, device):
    def run():
        first = generate(qwen, prompts(device, "plain"), max_new_tokens=6)
        state = cache_of(first).layers[0].recurrent_states[0]
        tokens = torch.cat([first.sequences, prompts(device, length=3)["input_ids"]], 1)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        second = generate(qwen, with_cache(qwen, cache_of(first), inputs), max_new_tokens=6)
        assert cache_of(second).layers[0].recurrent_states[0] is state
        return second

    assert replayed(compare(run)) == 3 + 3


def _replace_weight(model, cache):
    layer = model.model.layers[0].linear_attn.out_proj
    layer.weight = torch.nn.Parameter(layer.weight * 2)


def _scale_state(model, cache):
    cache.layers[0].recurrent_states[0].mul_(0.5)


def _replace_state(model, cache):
    cache.layers[0].conv_states[0] = cache.layers[0].conv_states[0] * 2


def _reorder(model, cache):
    cache.reorder_cache(torch.tensor([2, 0, 1], device=model.device))


def _forget(model, cache):
    cache.layers[0].has_previous_state[0] = False


@pytest.mark.parametrize(
    ("change", "count"),
    [(_scale_state, 7), (_replace_weight, 3), (_replace_state, 4), (_reorder, 4), (_forget, 4)],
)
def test_a_change_between_two_steps(device, change, count):
    """All but the first are noticed only after a replay, which is then dropped."""

    def run():
        model = hybrid("qwen3_5_text", device)
        cache = transformers.DynamicCache(config=model.config)
        changing = at_step(4, lambda: change(model, cache))
        inputs = with_cache(model, cache, prompts(device, "plain"))
        return generate(model, inputs, max_new_tokens=10, logits_processor=changing)

    assert replayed(compare(run)) == count


@pytest.mark.filterwarnings("ignore:rocm_accel")
def test_a_capture_that_fails_after_the_step_has_run(qwen, device, graphs, monkeypatch):
    capture = library.Graph.capture

    def failing(self, step):
        return capture(self, (lambda: step().logits.tolist()) if graphs else step)

    monkeypatch.setattr(library.Graph, "capture", failing)
    routes = compare(lambda: generate(qwen, prompts(device)))
    assert replayed(routes) == 0
    assert "capturing its step raised" in routes.reasons("decode")


def test_memory_that_runs_out_after_a_replay(qwen, device, monkeypatch):
    def exhausted(value):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(step_graph, "_copied", exhausted)
    assert "too little GPU memory" in compare(lambda: generate(qwen, prompts(device))).reasons("decode")


def _choose(monkeypatch, model, package, change=lambda output, state: (output, state)):
    """Leaves the delta rule's closure as transformers does if it finds the function in this package."""
    function = function_of(getattr(sys.modules[type(model).__module__], RULE))
    cell = cells_of(function)["implementation"]
    names = {"__name__": f"{package}.ops", "rule": inspect.unwrap(cell.cell_contents), "change": change}
    exec("def kernel(*args, **kwargs): return change(*rule(*args, **kwargs))", names)
    monkeypatch.setattr(cell, "cell_contents", torch.compiler.disable(names["kernel"]))


@pytest.mark.parametrize(("package", "count"), [("fla", NEW - 4), ("my_kernels", 0)])
def test_only_the_packages_that_transformers_chooses_are_known(qwen, device, monkeypatch, package, count):
    _choose(monkeypatch, qwen, package)
    routes = compare(lambda: generate(qwen, prompts(device)))
    assert replayed(routes) == count
    assert ("which my_kernels put there" in routes.reasons("decode")) == (count == 0)


def test_a_rule_that_is_chosen_anew_between_two_steps(qwen, device):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            choose = functools.partial(_choose, patch, qwen, "fla", lambda output, state: (output, state / 2))
            return generate(qwen, prompts(device), max_new_tokens=10, logits_processor=at_step(4, choose))

    assert replayed(compare(run)) == 3


def test_a_replay_that_leaves_a_wrong_state_is_found(qwen, device, monkeypatch):
    replay, fill, filled = library.Graph.replay, states.States.fill, []

    def spoiling(self):
        replay(self)
        for own, _ in filled[-1].with_hosts() if filled else ():
            own.mul_(2)

    monkeypatch.setattr(states.States, "fill", lambda self: filled.append(self) or fill(self))
    monkeypatch.setattr(library.Graph, "replay", spoiling)
    routes = compare(lambda: generate(qwen, prompts(device)))
    assert replayed(routes) == 0
    assert "leaves another recurrent state" in routes.reasons("decode")


@pytest.mark.parametrize(
    ("package", "reason"),
    [("transformers", "does not write it in place"), ("mine", "update_recurrent_state has been replaced")],
)
def test_a_state_that_is_assigned_stays_with_the_host(qwen, device, monkeypatch, package, reason):
    names = {"__name__": package}
    exec("def update(self, state, index=0, **_): self.recurrent_states[index] = state; return state", names)
    kind = transformers.cache_utils.LinearAttentionLayer
    monkeypatch.setattr(kind, "update_recurrent_state", names["update"])
    routes = compare(lambda: generate(qwen, prompts(device)))
    assert replayed(routes) == 0
    assert reason in routes.reasons("decode")


def test_a_cache_that_records_its_past_stays_with_the_host(qwen, device):
    def run():
        cache = transformers.DynamicCache(config=qwen.config)
        cache.activate_past_recording()
        output = generate(qwen, with_cache(qwen, cache, prompts(device)), max_new_tokens=6)
        vars(cache.layers[0]).pop("recurrent_states_history", None)
        return output

    routes = compare(run)
    assert replayed(routes) == 0
    assert "records its past" in routes.reasons("decode")


def test_beam_search_stays_with_the_host(qwen, device):
    routes = compare(lambda: generate(qwen, prompts(device), num_beams=2, max_new_tokens=4))
    assert replayed(routes) == 0
    assert "beam search" in routes.reasons("decode")


@pytest.mark.skipif(not is_missing("fla"), reason="transformers has kernels for it here")
def test_the_reference_rule_is_counted_once_for_each_token(qwen, device):
    routes = compare(lambda: generate(qwen, prompts(device)))
    assert (replayed(routes), routes.calls("recurrence")) == (NEW - 4, {"host": NEW})

"""transformers keeps the loop, so all that it does around a step is stock's."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import rocm_accel
from rocm_accel.adapters.transformers.decode import steps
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
from tests.adapters.transformers.models import build
from tests.support import assert_near

#: The prompt gives the first token. Two steps come before the first replay, and one before the next stage's.
REPLAYED = NEW - 4


@pytest.mark.parametrize("form", ["plain", "left", "holes"])
def test_the_steps_are_replayed_and_run_no_python(llama, device, form):
    routes = compare(lambda: generate(llama, prompts(device, form)), strict=True, attention="host")
    assert routes.calls("decode") == {"graph": REPLAYED, "host": 3}
    # The other ops are counted as if they had run.
    assert sum(routes.calls("glu").values()) == NEW * llama.config.num_hidden_layers


def test_sampling_draws_stocks_random_numbers(llama, device):
    states = []

    def run():
        output = generate(llama, prompts(device), do_sample=True, top_p=0.9, num_return_sequences=2)
        states.append(torch.rand(4, device=device))
        return output

    assert replayed(compare(run)) == REPLAYED
    assert torch.equal(*states)


def test_processors_criteria_streamers_and_scores(llama, device):
    seen = []

    class Streamer:
        def put(self, tokens):
            seen[-1].append(tokens.tolist())

        def end(self):
            seen[-1].append("end")

    def run():
        seen.append([])
        stop = [
            lambda tokens, scores, **_: torch.tensor([tokens.shape[1] >= PROMPT + n for n in (5, 9, 13)]).to(
                device
            )
        ]
        options = {
            "repetition_penalty": 1.5,
            "no_repeat_ngram_size": 2,
            "eos_token_id": 2,
            "output_scores": True,
        }
        output = generate(llama, prompts(device), streamer=Streamer(), stopping_criteria=stop, **options)
        seen.append(torch.stack(output.scores).nan_to_num(neginf=0))
        return output

    assert replayed(compare(run)) > 0
    assert seen[0] == seen[2]
    assert_near(seen[3:], seen[1:2], 1e-4)


def test_each_step_has_hidden_states_of_its_own(llama, device):
    states = []

    def run():
        output = generate(llama, prompts(device), output_hidden_states=True)
        states.append([layer for step in output.hidden_states[1:] for layer in step])
        return output

    assert replayed(compare(run)) > 0
    assert_near(states[1], states[0], 1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_a_second_turn_continues_from_the_first_ones_cache(model_type, device):
    model = build(model_type, device).eval()

    def run():
        first, reply = generate(model, inputs := prompts(device)), prompts(device, "plain", seed=2)
        # Another call gets the same graphs meanwhile.
        generate(model, prompts(device, seed=3))
        tokens = torch.cat([first.sequences, reply["input_ids"]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, NEW + PROMPT), value=1)
        cache = pickle.loads(pickle.dumps(cache_of(first)))
        assert_near([cache.layers[0].keys], [cache_of(first).layers[0].keys], 0)
        return generate(model, {"input_ids": tokens, "attention_mask": mask, CACHE: cache_of(first)})

    assert replayed(compare(run)) > 3 * REPLAYED


def test_a_callers_cache_is_right_after_every_step_and_may_be_edited(llama, device):
    lengths = []

    def run():
        cache = transformers.DynamicCache(config=llama.config)

        def meddle(tokens, scores):
            lengths.append(cache.get_seq_length() - tokens.shape[1])
            if tokens.shape[1] == PROMPT + 4:
                cache.layers[0].values[:, :, -2].mul_(3)
            if tokens.shape[1] == PROMPT + 6:
                cache.layers[1].keys = cache.layers[1].keys.flip(2)
            if tokens.shape[1] == PROMPT + 13:
                cache.layers[1].values.data = cache.layers[1].values * 2
            return scores

        return generate(llama, prompts(device) | {CACHE: cache}, logits_processor=[meddle])

    assert replayed(compare(run)) > 4
    assert set(lengths) == {0}


def test_a_view_that_user_code_keeps_is_not_overwritten_by_a_later_call(llama, device):
    rocm_accel.enable(anywhere=True)
    cache, kept = transformers.DynamicCache(config=llama.config), []
    keep = at_step(5, lambda: kept.extend([view := cache.layers[0].keys.detach()[:, :, :3], view.clone()]))
    generate(llama, prompts(device) | {CACHE: cache}, logits_processor=keep)
    generate(llama, prompts(device, seed=2))
    assert torch.equal(*kept)


def test_an_error_in_the_loop_leaves_the_cache_whole(llama, device, routes):
    caches = [transformers.DynamicCache(config=llama.config) for _ in range(2)]
    for cache in caches:
        with pytest.raises(ZeroDivisionError):
            generate(llama, prompts(device) | {CACHE: cache}, logits_processor=at_step(5, lambda: 1 / 0))
        rocm_accel.enable(anywhere=True)
    generate(llama, prompts(device, seed=2))
    assert replayed(routes) > REPLAYED
    assert_near([caches[1].layers[1].keys[0]], [caches[0].layers[1].keys[0]], 1e-4)


def test_a_graph_serves_calls_in_and_out_of_inference_mode(llama, device, graphs):
    def run():
        with torch.inference_mode():
            generate(llama, prompts(device))
        return generate(llama, prompts(device))

    assert replayed(compare(run)) == REPLAYED + NEW - 1
    assert len(graphs) == 2


def test_embeddings_as_the_prompt(llama, device):
    inputs = prompts(device)
    inputs["inputs_embeds"] = llama.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert replayed(compare(lambda: generate(llama, inputs))) == REPLAYED


def test_a_short_call_captures_nothing(llama, device, graphs, monkeypatch):
    monkeypatch.setattr(steps, "CAPTURE_STEPS", 8)
    routes = compare(lambda: [generate(llama, prompts(device), max_new_tokens=8) for _ in range(4)][-1])
    assert (graphs, routes.calls("decode")) == ([], {"host": 28})
    assert "a short call makes no capture" in routes.reasons("decode")


def test_calls_that_are_each_too_short_for_a_capture_share_one(llama, device, graphs, monkeypatch):
    monkeypatch.setattr(steps, "CAPTURE_STEPS", 4)
    routes = compare(lambda: [generate(llama, prompts(device), max_new_tokens=7) for _ in range(3)][-1])
    assert (len(graphs), routes.calls("decode")) == (1, {"host": 6 + 5, "graph": 1 + 6})


def test_a_subclass_may_keep_each_steps_logits(llama, device):
    kept = []

    class Keeping(type(llama)):
        def _update_model_kwargs_for_generation(self, outputs, *args, **kwargs):
            kept.append(outputs.logits[:, -1])
            return super()._update_model_kwargs_for_generation(outputs, *args, **kwargs)

    llama.__class__ = Keeping
    assert replayed(compare(lambda: generate(llama, prompts(device)))) == REPLAYED
    assert_near(kept[NEW:], kept[:NEW], 1e-4)


def test_disabling_during_a_call(llama, device, graphs):
    routes = compare(
        lambda: generate(llama, prompts(device), logits_processor=at_step(4, rocm_accel.disable))
    )
    assert (routes.calls("decode"), [graph() for graph in graphs]) == ({"host": 2, "graph": 2}, [None])


def test_threads_that_generate_at_once(llama, device, routes):
    jobs = [prompts(device, seed=seed) for seed in range(3)]
    stock = [generate(llama, inputs, max_new_tokens=30) for inputs in jobs]
    rocm_accel.enable(anywhere=True)
    generate(llama, jobs[0], max_new_tokens=2)
    start = threading.Barrier(len(jobs))

    def work(inputs):
        start.wait()
        # The draws come from the generator that a capture would lock.
        return [generate(llama, inputs, max_new_tokens=30, do_sample=True, top_k=1) for _ in range(2)]

    with ThreadPoolExecutor(len(jobs)) as pool:
        for outputs, wanted in zip(pool.map(work, jobs), stock, strict=True):
            for output in outputs:
                assert_same(output, wanted)
    assert replayed(routes) > 60


def test_the_model_holds_no_trace(llama, device):
    before = copy.copy(vars(llama))
    assert replayed(compare(lambda: generate(llama, prompts(device)))) > 0
    assert vars(llama).keys() == before.keys()
    assert b"rocm_accel" not in pickle.dumps(llama.config)


@pytest.mark.parametrize("settings", [{"decode": "host"}, {"hosts": "apex"}])
def test_it_can_be_switched_off(llama, device, graphs, settings):
    assert compare(lambda: generate(llama, prompts(device)), **settings).calls("decode") == {}
    assert graphs == []

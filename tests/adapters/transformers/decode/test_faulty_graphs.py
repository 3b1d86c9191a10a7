"""Graphs that replay wrongly, or cannot be captured, cost only the speed."""

import warnings

import pytest
import torch

from rocm_accel.adapters.transformers.decode.step_graph import StepGraph
from rocm_accel.libraries import graphs as library
from rocm_accel.ops.decode.call import DecodeCall
from rocm_accel.routing import child_trial, verdicts
from tests.adapters.transformers.decode.support import NEW, compare, generate, prompts, replayed

_CHILD_TRIAL = child_trial.why_failed

pytestmark = pytest.mark.once


def twice(model, device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        routes = compare(lambda: [generate(model, prompts(device), do_sample=True) for _ in range(2)][1])
    assert routes.calls("decode") == {"host": 2 * (NEW - 1)}
    (warning,) = [str(x.message) for x in caught if "rocm_accel" in str(x.message)]
    return warning, routes.reasons("decode")


def test_a_graph_that_fails_its_trial_is_never_given_a_model(llama, device, graphs, monkeypatch):
    monkeypatch.setattr(library.Graph, "replay", lambda self: None)
    assert all("failed vetting" in text for text in twice(llama, device))
    assert graphs == []


def test_a_wrong_first_replay_is_stored(llama, device, graphs, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    replay = library.Graph.replay
    monkeypatch.setattr(library.Graph, "replay", lambda self: graphs or replay(self))
    assert all("a replay is off by" in text for text in twice(llama, device))
    assert len(graphs) == 1
    monkeypatch.setattr(verdicts, "in_process", {})
    assert (
        "a replay is off by"
        in _CHILD_TRIAL("decode", "graph", DecodeCall(llama.device, llama.dtype), False).text
    )


def test_a_capture_that_raises(llama, device, graphs, monkeypatch):
    capture = library.Graph.capture

    def with_an_illegal_call(self, step):
        return capture(self, (lambda: torch.ones(1, device=device).tolist()) if graphs else step)

    monkeypatch.setattr(library.Graph, "capture", with_an_illegal_call)
    assert all("capturing its step raised" in text for text in twice(llama, device))
    assert len(graphs) == 1


def test_a_step_that_differs_on_a_fixed_cache_is_given_up(llama, device, graphs, monkeypatch):
    feed = StepGraph._feed
    monkeypatch.setattr(
        StepGraph,
        "_feed",
        lambda self, call, position: feed(self, call, position) or self._inputs["position_ids"].add_(3),
    )
    routes = compare(lambda: generate(llama, prompts(device)))
    assert (replayed(routes), len(graphs)) == (0, 3)
    assert "its step gives other logits" in routes.reasons("decode")


@pytest.mark.parametrize("is_intact", [True, False])
def test_a_graph_whose_workspace_was_freed_is_captured_again(llama, device, graphs, monkeypatch, is_intact):
    def run():
        generate(llama, prompts(device), max_new_tokens=6)
        if graphs and not is_intact and device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        elif not is_intact and device.type == "cpu":
            monkeypatch.setattr(library.Graph, "is_intact", lambda self: False)
        return generate(llama, prompts(device), max_new_tokens=6)

    assert replayed(compare(run)) == (8 if is_intact else 6)
    assert len(graphs) == (1 if is_intact else 2)


def test_a_call_with_nan_logits_is_not_held_against_the_model(llama, device):
    def run():
        weight = llama.lm_head.weight.data
        first, weight[0, 0] = float(weight[0, 0]), torch.nan
        generate(llama, prompts(device))
        weight[0, 0] = first
        return generate(llama, prompts(device))

    assert replayed(compare(run)) == NEW - 4

"""What graphs hold, and for how long."""

import copy
import gc
import weakref

import pytest
import torch

import rocm_accel
from rocm_accel.adapters.transformers.decode.cache import Buffers
from rocm_accel.libraries import graphs as library
from rocm_accel.ops.decode import shelf
from tests.adapters.transformers.decode.support import NEW, cache_of, compare, generate, prompts, replayed
from tests.adapters.transformers.models import WINDOW, build
from tests.support import needs_gpu

pytestmark = pytest.mark.once


def living(graphs):
    return [graph for reference in graphs if (graph := reference())]


def test_the_cache_follows_the_tokens_made_and_a_window_stays_short(device, graphs):
    model = build("gemma3_text", device).eval()
    rocm_accel.enable(anywhere=True)
    stop = [lambda tokens, scores, **_: tokens.new_full((3,), tokens.shape[1] >= 40, dtype=torch.bool)]
    output = generate(model, prompts(device), max_new_tokens=10**9, stopping_criteria=stop)
    slots = [[layer.buffers[0].shape[2] for layer in x.buffers._layers.values()] for x in living(graphs)]
    assert slots == [[16, 16], [17 + WINDOW, 32], [17 + WINDOW, 48]]
    for layer in cache_of(output).layers:
        assert layer.keys.untyped_storage().nbytes() == layer.keys.nbytes


def test_later_calls_reuse_the_graphs_whatever_the_prompts_length(llama, device, graphs):
    def run():
        generate(llama, prompts(device))
        return generate(llama, prompts(device, length=9, seed=2))

    assert replayed(compare(run)) == (NEW - 4) + (NEW - 1)
    assert len(graphs) == 2


def test_the_number_of_graphs_is_bounded(llama, device, graphs):
    rocm_accel.enable(anywhere=True)
    for rows in range(1, shelf.MOST_GRAPHS + 3):
        generate(llama, prompts(device, rows=rows), max_new_tokens=5)
    assert (len(graphs), len(living(graphs))) == (shelf.MOST_GRAPHS + 2, shelf.MOST_GRAPHS)


def test_a_graph_that_is_large_for_the_gpu_is_not_kept(llama, device, graphs, monkeypatch):
    monkeypatch.setattr(library, "total_memory", lambda device: 1000)
    assert replayed(compare(lambda: generate(llama, prompts(device)))) == NEW - 4
    assert (len(graphs), living(graphs)) == (2, [])


# The double keeps the weights' memory alive, which a graph does not.
@pytest.mark.parametrize("end", ["deleted", pytest.param("cast", marks=needs_gpu), "disabled"])
def test_graphs_go_with_the_model(device, graphs, end):
    model = build("llama", device).eval()
    rocm_accel.enable(anywhere=True)
    generate(model, prompts(device))
    assert len(living(graphs)) == 2
    if end == "deleted":
        del model
        gc.collect()
    elif end == "cast":
        model.half()
    else:
        rocm_accel.disable()
    assert living(graphs) == []


def test_a_refused_capture_keeps_nothing_alive(device, graphs):
    model = build("llama", device, attn_implementation="eager", attention_dropout=0.5).train()
    rocm_accel.enable(anywhere=True)
    # A first use imports and compiles, which leaves cycles of its own.
    generate(copy.deepcopy(model), prompts(device))
    graphs.clear()
    gc.collect()
    gc.disable()
    try:
        generate(model, prompts(device))
        reference = weakref.ref(model)
        del model
        assert (len(graphs), living(graphs), reference()) == (1, [], None)
    finally:
        gc.enable()


@pytest.mark.parametrize("allocations", [1, 3])
def test_running_out_of_memory_falls_back_to_the_hosts_loop(llama, device, graphs, monkeypatch, allocations):
    allocate, left = Buffers._allocate, iter(range(allocations))

    def until_full(*arguments):
        if next(left, None) is None:
            raise torch.OutOfMemoryError("out of memory")
        return allocate(*arguments)

    monkeypatch.setattr(Buffers, "_allocate", until_full)
    routes = compare(lambda: generate(llama, prompts(device)))
    assert replayed(routes) == (0 if allocations == 1 else 7)
    assert "too little GPU memory" in routes.reasons("decode")
    assert living(graphs) == []

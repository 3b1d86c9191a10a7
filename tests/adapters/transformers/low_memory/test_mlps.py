import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import rocm_accel
from rocm_accel.adapters.transformers.low_memory import mlps
from tests.adapters.transformers.low_memory.support import checkpointed, compare, enable, step
from tests.adapters.transformers.models import batch, build
from tests.support import Products, assert_near

#: No other axis of the model has this length.
WIDTH = 200


class WideTensors(TorchDispatchMode):
    """It counts the elements that are alive in tensors of the MLP's width."""

    # A mode from any other module would stop all routing.
    __module__ = "torch.testing"

    def __init__(self):
        super().__init__()
        self.seen, self.peak = {}, 0

    def alive(self):
        return sum(size for storage, size in self.seen.items() if not storage.expired())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.shape[-1:] == (WIDTH,) and result.shape[0] in (3, 11, 9, 42):
            self.seen.setdefault(StorageWeakRef(result.untyped_storage()), result.numel())
            self.peak = max(self.peak, self.alive())
        return result


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    model.enable_input_require_grads()
    options = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, options).train()


@pytest.mark.parametrize("has_adapters", [False, True])
def test_tiles_hold_less_and_cost_no_further_product(pages, has_adapters):
    model = checkpointed(intermediate_size=WIDTH)
    model, peaks, costs = adapted(model) if has_adapters else model, [], []
    stock = step(model)
    for low_memory in (False, True):
        enable(low_memory=low_memory)
        step(model)
        with Products() as counter, WideTensors() as watch:
            assert_near(step(model), stock, 5e-5)
        peaks.append(watch.peak)
        costs.append(counter.flops)
    assert peaks[1] < peaks[0] / 2
    assert costs[1] == costs[0]


@pytest.mark.parametrize("has_adapters", [False, True])
def test_without_checkpoints_the_activation_s_result_is_not_kept(routes, has_adapters):
    model = build("llama", intermediate_size=WIDTH)
    model, kept = adapted(model) if has_adapters else model, []
    assert compare(lambda: step(model)).calls("low_memory") == {"recomputed": 2, "host": 2}
    assert "its layer is not checkpointed" in routes.reasons("low_memory")
    for low_memory in (False, True):
        enable(low_memory=low_memory)
        with WideTensors() as watch:
            logits = model(**batch("plain"), use_cache=False).logits
        kept.append(watch.alive() / (WIDTH * logits.shape[:2].numel()))
    assert kept[0] - kept[1] == 2


def test_without_gradients_long_rows_are_tiled_too(device):
    model = build("llama", device)
    work = torch.no_grad()(lambda: [model(**batch("plain", device)).logits])
    assert compare(work).calls("low_memory") == {"tiled": 2}


def test_short_rows_are_not_tiled(device, pages, monkeypatch):
    monkeypatch.setattr(mlps, "TILE_TOKENS", 22)
    assert compare(lambda: step(checkpointed(device=device))).backends("low_memory") == {"offloaded"}


def test_dropout_keeps_its_random_numbers(device, pages):
    model = adapted(checkpointed(device=device), lora_dropout=0.2)
    routes = compare(lambda: step(model))
    assert routes.backends("low_memory") == {"offloaded", "host"}
    assert "set lora_dropout=0" in routes.reasons("low_memory")


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_hook_sees_the_whole_batch_and_may_edit_it(pages, is_checkpointed):
    model = checkpointed() if is_checkpointed else build("llama")
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(
            lambda _, args: args[0].sub_(args[0].detach().mean(1, True))
        )
    routes = compare(lambda: step(model))
    assert routes.backends("low_memory") <= {"offloaded", "host"}
    assert is_checkpointed or "keeps its activation's result" in routes.reasons("low_memory")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_weight():
    down = (model := build("llama")).model.layers[0].mlp.down_proj
    down.weight = torch.nn.Parameter(down.weight.detach().to_sparse_csr(), requires_grad=False)
    assert "recomputed" in compare(lambda: step(model)).backends("low_memory")


def test_adapters_may_be_switched_off_between_the_passes():
    model = adapted(build("llama"))
    weights = [x for x in model.parameters() if x.requires_grad]

    def work():
        loss = model(**batch("plain"), use_cache=False).logits.square().mean()
        layers = [layer for layer in model.modules() if hasattr(layer, "lora_A")]
        for layer in layers:
            layer._disable_adapters = True
        rocm_accel.disable()
        found = torch.autograd.grad(loss, weights)
        for layer in layers:
            layer._disable_adapters = False
        return found

    assert compare(work).calls("low_memory")["recomputed"] == 2


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_second_derivatives(pages, is_checkpointed):
    options = {"attn_implementation": "eager"}
    model = checkpointed(**options) if is_checkpointed else build("llama", **options)
    weights = list(model.parameters())

    def work():
        loss = model(**batch("plain"), use_cache=False).logits.square().mean()
        first = torch.autograd.grad(loss, weights, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), weights)

    assert ("tiled" if is_checkpointed else "recomputed") in compare(work).backends("low_memory")


def test_a_weight_that_is_edited_between_the_passes_raises_as_in_stock():
    model = build("llama")
    for switch in (rocm_accel.disable, enable):
        switch()
        logits = model(**batch("plain"), use_cache=False).logits
        model.model.layers[0].mlp.down_proj.weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            logits.sum().backward()


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_an_mlp_that_ends_in_dropout_is_tiled_only_if_it_drops_nothing(pages, rate):
    model = checkpointed("seed_oss", head_dim=16, attention_dropout=0.0, residual_dropout=rate)
    routes = compare(lambda: step(model))
    assert ("tiled" in routes.backends("low_memory")) == (not rate)
    assert ("its dropout would draw other random numbers" in routes.reasons("low_memory")) == bool(rate)
    model.gradient_checkpointing_disable()
    assert compare(lambda: step(model)).calls("low_memory")["recomputed"] == 2

"""Whole GPT models against stock: on Megatron's own layers anywhere, and on Transformer Engine's on a GPU."""

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

import rocm_accel
from rocm_accel.benchmarks import megatron
from rocm_accel.benchmarks.comparison import Setup, measure
from rocm_accel.measuring import session
from tests.adapters.megatron.support import RELEASE, needs_te, since
from tests.support import assert_near, needs_gpu

pytestmark = [
    since(0, 16),
    pytest.mark.skipif(RELEASE >= (0, 21) and not torch.cuda.is_available(), reason="its tables name CUDA"),
    pytest.mark.usefixtures("models_run"),
    pytest.mark.filterwarnings("ignore:mscale"),
]
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_head_dim": 8, "qk_pos_emb_head_dim": 8, "v_head_dim": 16}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
#: Each has the fields of its configuration, and the model's arguments.
MODELS = {
    "partial": ({"rotary_interleaved": True}, {"position_embedding_type": "rope", "rotary_percent": 0.5}),
    "YaRN": ({"num_query_groups": 2}, {"position_embedding_type": "yarn"}),
    "YaRN, recomputed": (RECOMPUTED, {"position_embedding_type": "yarn"}),
    "multimodal": ({"mrope_section": [2, 3, 3]}, {"position_embedding_type": "mrope"}),
    "latent": ({**LATENT, "rope_type": "yarn", "mscale": 1.0}, {"position_embedding_type": "rope"}),
}


class LatentAttention(DotProductAttention):
    """Megatron's own attention is not told the size of a head. Here keys and values have the same."""

    def __init__(self, *args, k_channels=None, v_channels=None, **kwargs):
        super().__init__(*args, **kwargs)


def local_gpt(name, device):
    fields, arguments = MODELS[name]
    config = (MLATransformerConfig if name == "latent" else TransformerConfig)(
        **{"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "kv_channels": 16, **fields},
        **{"attention_dropout": 0.0, "hidden_dropout": 0.0, "normalization": "RMSNorm"},
        # Large weights make attention depend on the positions.
        init_method_std=0.15,
        use_cpu_initialization=True,
    )
    vars(config).update(megatron.YARN if "YaRN" in name else {})
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    layer = gpt_layer_specs.get_gpt_layer_local_spec(
        multi_latent_attention=name == "latent", normalization="RMSNorm"
    )
    if name == "latent":
        layer.submodules.self_attention.submodules.core_attention = LatentAttention
    block = TransformerBlockSubmodules([layer] * 2, WrappedTorchNorm)
    return GPTModel(config, block, 128, 64, **arguments).to(device)


# Megatron 0.16 cannot build latent attention unless it can import TE's layers.
@pytest.mark.parametrize("name", [pytest.param(x, marks=[needs_te] * (x == "latent")) for x in MODELS])
def test_a_step_on_megatrons_own_layers(name, groups, device, routes):
    model, tokens = local_gpt(name, device), torch.randint(128, (2, 8), device=device)
    positions = torch.randint(8, (3, 2, 8) if name == "multimodal" else (2, 8), device=device)
    grad = torch.randn(2, 8, 128, device=device)

    def step():
        model.zero_grad()
        (logits := model(tokens, positions, None)).backward(grad)
        return [logits.detach(), *(weight.grad for weight in model.parameters())]

    expected = step()
    rocm_accel.enable("megatron", anywhere=True, rope="triton", strict=True)
    assert_near(step(), expected, 1e-4)
    assert routes.calls("rope") == {"triton": 8 if "recomputed" in name else 4}


@needs_gpu
@needs_te
@pytest.mark.parametrize(("name", "host"), [("llama", "transformer_engine"), ("gpt-oss", "megatron")])
def test_training_on_transformer_engine(name, host, groups, device, routes):
    model = megatron.gpt_on_te(Setup(device, torch.bfloat16, small=True), name)
    weights, tokens = list(model.parameters()), torch.randint(1024, (2, 256), device=device)
    positions, start = torch.arange(256, device=device).expand(2, -1), [w.detach().clone() for w in weights]

    def losses():
        masters, found = [weight.to(torch.float32, copy=True) for weight in start], []
        optimiser = torch.optim.Adam(masters, lr=1e-4)
        for _ in range(8):
            for weight, master in zip(weights, masters, strict=True):
                weight.data.copy_(master)
            model.zero_grad()
            loss = model(tokens, positions, None, labels=tokens.roll(-1, 1)).mean()
            loss.backward()
            for weight, master in zip(weights, masters, strict=True):
                master.grad = None if weight.grad is None else weight.grad.float()
            optimiser.step()
            found.append(loss.item())
        return found

    def hosts_calls():
        rows = rocm_accel.report().to_dict()["routes"]
        return sum(row["calls"] for row in rows if (row["host"], row["op"]) == (host, "rope"))

    stock, before = losses(), hosts_calls()
    rocm_accel.enable(anywhere=True, rope="triton")
    assert losses() == pytest.approx(stock, rel=5e-3)
    assert stock[-1] < 0.98 * stock[0]
    assert (routes.calls("rope"), hosts_calls() - before) == ({"triton": 32}, 32)


@pytest.mark.parametrize("name", ["rope-yarn", "llama", "gpt-oss"])
def test_a_benchmark_checks_its_results_and_leaves_no_process_group(name, device, monkeypatch):
    setup = Setup(session.best_device(), session.best_dtype(device), small=True)
    if not setup.has("transformer_engine"):
        monkeypatch.setattr(megatron, "gpt_on_te", lambda *_: local_gpt("YaRN", device).to(setup.dtype))
        monkeypatch.setattr(megatron, "_LENGTH", 256)
        monkeypatch.setattr(Setup, "has", lambda *_: True)
    rows = measure(dict(megatron.cases(setup))[f"megatron-{name}"](), setup)["results"]
    assert [row["problem"] for row in rows] == [None] * len(rows)
    assert [route for route in rows[-1]["routes"] if "rope" in route] == ["rope: triton"]
    assert not torch.distributed.is_initialized()

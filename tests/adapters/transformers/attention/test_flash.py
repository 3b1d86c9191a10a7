"""Models that name flash attention, without its package. Eager attention is the standard."""

import sys
import types
from unittest import mock

import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

import rocm_accel
from rocm_accel.ops.attention import cu_seqlens
from tests.adapters.transformers.models import IS_V5, LENGTH, WINDOW, batch, build, generate
from tests.support import assert_near, routes_when_compiled

FLASH = "flash_attention_2"
DOCUMENTS = (5, 1, 8)
GEMMA2 = {"head_dim": 16, "sliding_window": WINDOW, "attn_logit_softcapping": 0.5}
pytestmark = pytest.mark.filterwarnings("error:rocm_accel")


@pytest.fixture(autouse=True)
def _forget_the_loaded_functions(monkeypatch):
    for name in ("_loaded_implementation", "_flash_fn", "_flash_varlen_fn"):
        monkeypatch.setattr(flash_utils, name, None, raising=False)


def results(model, logits):
    model.zero_grad()
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)))
    return [logits.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


def one_by_one(model_type, rows, **options):
    model, tokens = build(model_type, attn_implementation="eager", **options), batch("plain")["input_ids"]
    parts = [
        torch.cat([model(document[None]).logits for document in row.split(lengths)], 1)
        for row, lengths in zip(tokens, rows, strict=False)
    ]
    return results(model, torch.cat(parts))


def packed_row():
    return {name: tensor[:1] for name, tensor in batch("packed").items()}


def bounds(lengths):
    ends = torch.tensor([0, *lengths]).cumsum(0).int()
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": LENGTH, "max_length_k": LENGTH}


@pytest.mark.parametrize("name", [FLASH, "flash_attention_3"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "deepseek_v3", "gpt_oss"])
def test_restarting_positions_separate_documents_even_with_a_cache(routes, model_type, name):
    expected = one_by_one(model_type, [DOCUMENTS])
    rocm_accel.enable(anywhere=True, rope="torch", experts="torch")
    model = build(model_type, attn_implementation=name)
    assert model.config._attn_implementation == name
    assert_near(results(model, model(**packed_row(), use_cache=True).logits), expected, 1e-4)
    assert routes.calls("attention") == {"torch": 2}


@pytest.mark.parametrize("name", [FLASH, "flash_attention_3", "kernels-community/aiter-flash-attn@v1"])
def test_so_they_do_where_the_request_was_for_the_hub_s_kernel(routes, monkeypatch, name):
    expected = one_by_one("llama", [DOCUMENTS])
    rocm_accel.enable(anywhere=True, attention="torch,hub")
    with monkeypatch.context() as on_rocm:
        on_rocm.setattr(torch.version, "hip", "7.0")
        model = build("llama", attn_implementation=name)
    assert_near(results(model, model(**packed_row(), use_cache=True).logits), expected, 1e-4)
    assert routes.calls("attention") == {"torch": 2}


def test_every_row_is_separated(routes):
    expected = one_by_one("llama", [DOCUMENTS, [LENGTH], [7, 7]])
    rocm_accel.enable(anywhere=True, rope="torch")
    model = build("llama", attn_implementation=FLASH)
    assert_near(results(model, model(**batch("packed")).logits), expected, 1e-4)
    assert routes.calls("attention") == {"torch": 2}


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_one_row_of_positions_separates_the_whole_batch(routes, model_type):
    expected = one_by_one(model_type, [DOCUMENTS] * 3)
    rocm_accel.enable(anywhere=True, rope="torch")
    model = build(model_type, attn_implementation=FLASH)
    logits = model(batch("plain")["input_ids"], position_ids=packed_row()["position_ids"]).logits
    assert_near(results(model, logits), expected, 1e-4)
    assert routes.calls("attention") == {"torch": 2}


def test_cu_seq_lens_separate_documents_and_may_be_refilled():
    expected = [one_by_one("llama", [lengths]) for lengths in (DOCUMENTS, (2, 9, 3))]
    rocm_accel.enable(anywhere=True, rope="torch")
    model, given = build("llama", attn_implementation=FLASH), bounds(DOCUMENTS)
    for wanted in expected:
        assert_near(results(model, model(packed_row()["input_ids"], **given).logits), wanted, 1e-4)
        given["cu_seq_lens_q"].copy_(bounds((2, 9, 3))["cu_seq_lens_q"])


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_generation_from_a_padded_batch(routes, model_type):
    tokens, logits = generate(build(model_type, attn_implementation="eager"), batch("left"))
    rocm_accel.enable(anywhere=True, rope="torch")
    ours = generate(build(model_type, attn_implementation=FLASH), batch("left"))
    assert torch.equal(ours[0], tokens)
    assert_near([ours[1]], [logits], 1e-4)
    assert routes.calls("attention") == {"torch": 12}


def test_the_bounds_are_read_once_in_a_pass(monkeypatch):
    rocm_accel.enable(anywhere=True, rope="torch")
    model = build("llama", attn_implementation=FLASH, num_hidden_layers=3)
    model(**packed_row(), **bounds(DOCUMENTS))
    monkeypatch.setattr(cu_seqlens, "masking_of", read := mock.Mock(wraps=cu_seqlens.masking_of))
    model(**packed_row(), **bounds(DOCUMENTS))
    assert read.call_count == 1


def test_a_vision_tower_attends_within_each_image(routes):
    sizes = {"depth": 2, "embed_dim": 32, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    patches, grids = torch.randn(24, 24), torch.tensor([[1, 4, 4], [1, 2, 4]])

    def features(name):
        torch.manual_seed(0)
        config = Qwen2VLVisionConfig(**sizes, initializer_range=0.2)
        out = Qwen2VisionTransformerPretrainedModel._from_config(config, attn_implementation=name)(
            patches, grids
        )
        return getattr(out, "last_hidden_state", out).detach()

    expected = features("eager")
    rocm_accel.enable(anywhere=True, rope="torch")
    assert_near([features(FLASH)], [expected], 1e-4)
    assert routes.calls("attention") == {"torch": 2}


def test_a_soft_cap_is_honoured_and_reported(routes):
    expected = one_by_one("gemma2", [DOCUMENTS], **GEMMA2)
    rocm_accel.enable(anywhere=True, rope="torch")
    model = build("gemma2", attn_implementation=FLASH, **GEMMA2)
    assert_near(results(model, model(**packed_row()).logits), expected, 1e-4)
    assert routes.calls("attention") == {"host": 2}
    assert "torch: does not take a soft cap" in routes.reasons("attention")


def test_after_disable_the_model_stays_right_and_says_what_to_do(routes):
    expected = one_by_one("mistral", [DOCUMENTS])
    rocm_accel.enable(anywhere=True, rope="torch")
    model = build("mistral", attn_implementation=FLASH)
    rocm_accel.disable()
    with pytest.warns(RuntimeWarning, match="set_attn_implementation"):
        assert_near(results(model, model(**packed_row()).logits), expected, 1e-4)
    assert routes.calls("attention") == {}
    rocm_accel.enable(anywhere=True, rope="torch")
    model(**packed_row())
    assert routes.calls("attention") == {"torch": 2}


@routes_when_compiled
def test_it_compiles_into_one_graph():
    rocm_accel.enable(anywhere=True, rope="torch")
    model, targets = build("llama", dtype=torch.float16, attn_implementation=FLASH), []
    inputs = {**packed_row(), **bounds(DOCUMENTS), "use_cache": False}
    expected = results(model, model(**inputs).logits)

    def record(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    # 4.57 branches on the positions' values, which breaks the graph.
    compiled = torch.compile(model, backend=record, fullgraph=IS_V5)
    assert_near(results(model, compiled(**inputs).logits), expected, 1e-2)
    assert "rocm_accel.attention" in targets


def test_a_model_that_needs_the_package_gets_its_default_and_a_warning():
    rocm_accel.enable(anywhere=True, rope="torch")
    with pytest.warns(RuntimeWarning, match="GPTNeo.* needs the flash_attn package"):
        model = build("gpt_neo", attn_implementation=FLASH, attention_types=[[["global"], 2]], num_layers=2)
    assert model.config._attn_implementation == "eager"


@pytest.mark.skipif(IS_V5, reason="these have flash code of their own only in 4.57")
@pytest.mark.parametrize("model_type", ["falcon", "qwen2_moe", "stablelm"])
def test_flash_code_of_a_model_s_own_separates_documents(routes, model_type):
    small = {"num_experts": 2, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 8}
    expected = one_by_one(model_type, [DOCUMENTS], **small)
    rocm_accel.enable(anywhere=True, rope="torch")
    model = build(model_type, attn_implementation=FLASH, **small)
    assert_near(results(model, model(**packed_row()).logits), expected, 1e-4)
    assert routes.calls("attention") == {"torch": 2}


@pytest.mark.parametrize("why", ["installed", "unrouted", "host"])
def test_otherwise_the_request_is_the_host_s(monkeypatch, why):
    asked = []

    def check(self, attn_implementation, *args, **kwargs):
        asked.append(attn_implementation)
        return "eager"

    monkeypatch.setattr(transformers.PreTrainedModel, "_check_and_adjust_attn_implementation", check)
    monkeypatch.setattr(torch.version, "hip", None)
    model_class = transformers.LlamaForCausalLM
    if why == "installed":
        monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    rocm_accel.enable(anywhere=why != "unrouted", attention="host" if why == "host" else None)
    assert isinstance(build("llama", attn_implementation=FLASH), model_class)
    assert asked[0] == FLASH
    rocm_accel.disable()

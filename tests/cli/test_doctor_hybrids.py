import pytest
import torch

from rocm_accel.cli.doctor import fla_faults
from rocm_accel.cli.main import main
from rocm_accel.measuring.workloads import tracing
from rocm_accel.measuring.workloads.layer_kinds import unserved_in
from tests.adapters.transformers.hybrids import has_functions
from tests.adapters.transformers.models import HYBRIDS, build
from tests.adapters.transformers.test_recurrences import pytestmark as without_kernels


@without_kernels
def test_a_slow_model_comes_first_and_is_no_failure(in_process, config_folder, capsys, monkeypatch):
    monkeypatch.setenv("ROCM_ACCEL_ANYWHERE", "1")
    assert main(["doctor", "--model", str(config_folder("qwen3_next", **HYBRIDS["qwen3_next"]))]) == 0
    text = capsys.readouterr().out
    assert text.startswith("ADVICE [slow-model]\n  qwen3_next: its delta rule")
    assert "pip install fla-core" in text.split("\n\n")[0]
    assert text.endswith("The model will be slow: see the first lines.\n")
    assert "No problem found" not in text
    # Older releases run the layer's convolution by themselves.
    is_unserved = ["Qwen3NextGatedDeltaNet", "1"] in [line.split()[:2] for line in text.splitlines()]
    assert is_unserved != has_functions()


@pytest.mark.parametrize(
    ("model_type", "changes", "unserved"),
    [
        ("llama", {}, {}),
        ("llama", {"hidden_act": "relu2"}, {"LlamaMLP": 2}),
        ("llama4_text", {"num_local_experts": 2}, {}),
        ("cohere2", {}, {"Cohere2LayerNorm": 3}),
        ("gpt2", {}, {"LayerNorm": 5, "GPT2MLP": 2}),
        ("qwen3_next", {**HYBRIDS["qwen3_next"], "layer_types": ["full_attention"] * 2}, {}),
    ],
)
def test_each_kind_of_layer_that_we_do_not_serve_is_named(
    command, in_process, config_folder, model_type, changes, unserved
):
    model = command("doctor", "--model", config_folder(model_type, **changes))[1]["model"]
    assert {row["layer"]: row["count"] for row in model["unserved"]} == unserved
    assert model["slow"] == []


def test_layers_of_one_class_are_judged_one_by_one():
    model = build("llama", "meta", torch.bfloat16, num_hidden_layers=3)
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    assert [(row["layer"], row["count"]) for row in unserved_in(model)] == [("LlamaMLP", 1)]


def test_rope_in_complex_numbers_is_not_called_unrouted(config_folder):
    (note,) = tracing.describe(str(config_folder("llama4_text", num_local_experts=2)))["notes"]
    assert "complex numbers is routed" in note


@pytest.mark.parametrize(
    ("architecture", "installed", "switch", "codes"),
    [
        ("gfx1100", {"tilelang": "0.1.8"}, None, []),
        ("gfx1201", {"flash-linear-attention": "0.3.0"}, None, ["old-fla"]),
        ("gfx1100", {"fla-core": "0.4.1"}, None, ["old-fla", "fla-rdna3"]),
        ("gfx1201", {"fla-core": "0.4.2", "tilelang": "0.1.8"}, None, []),
        ("gfx942", {"fla-core": "0.5.1", "tilelang": "0.1.8"}, None, ["fla-tilelang"]),
        ("gfx942", {"fla-core": "0.5.1", "tilelang": "0.1.8"}, "0", []),
        ("gfx1151", {"fla-core": "0.5.2", "tilelang": "0.1.8"}, None, ["fla-rdna3"]),
        ("nvidia h100", {"fla-core": "0.5.0", "tilelang": "0.1.8"}, None, []),
    ],
)
def test_the_faults_of_fla(monkeypatch, architecture, installed, switch, codes):
    monkeypatch.setattr(fla_faults, "installed_version", installed.get)
    monkeypatch.delenv("FLA_TILELANG", raising=False)
    if switch:
        monkeypatch.setenv("FLA_TILELANG", switch)
    assert [finding.code for finding in fla_faults.findings([architecture])] == codes

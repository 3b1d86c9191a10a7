"""A model that runs transformers' reference delta rule or scan is the first thing in the report."""

import pickle

import pytest
import torch

import rocm_accel
from rocm_accel.adapters.transformers.attention.loading import is_missing
from rocm_accel.reporting.text import format_report
from tests.adapters.transformers.models import HYBRIDS, batch, build, logits_and_gradients
from tests.support import assert_near, run_python

pytestmark = pytest.mark.skipif(
    not (is_missing("fla") and is_missing("mamba_ssm")), reason="transformers has kernels for them here"
)
_TRAINING_STEP = """
    import rocm_accel
    from tests.adapters.transformers.models import HYBRIDS, batch, build

    rocm_accel.enable()
    build("qwen3_next", **HYBRIDS["qwen3_next"])(**batch("plain"), use_cache=False)
    print(rocm_accel.report())
"""


@pytest.mark.parametrize(
    ("model_type", "words"),
    [("qwen3_next", ["delta rule", "pip install fla-core"]), ("mamba2", ["scan", "install mamba-ssm"])],
)
def test_each_call_is_counted_also_under_strict_and_the_results_are_stock_s(
    device, routes, model_type, words
):
    model, inputs = (
        build(model_type, device, **HYBRIDS[model_type]),
        {"input_ids": batch("plain", device)["input_ids"]},
    )
    stock = logits_and_gradients(model, inputs)
    rocm_accel.enable(anywhere=True, strict=True, rope="torch", norm="torch", glu="torch", experts="torch")
    assert_near(logits_and_gradients(model, inputs), stock, 1e-4)
    assert routes.calls("recurrence") == {"host": 1}
    assert [word for word in (model_type, *words) if word not in routes.reasons("recurrence")] == []
    saved = pickle.dumps(build(model_type, **HYBRIDS[model_type]))
    rocm_accel.disable()
    assert b"rocm_accel" not in saved
    logits_and_gradients(model, inputs)
    assert routes.calls("recurrence") == {"host": 1}


def test_a_layer_still_compiles_whole(routes, fresh_compiler):
    layer = build("qwen3_next", **HYBRIDS["qwen3_next"]).model.layers[0].linear_attn
    x = torch.randn(1, 5, 64)
    # Under some compilers, the host's reference code takes other steps than it does by itself.
    stock = torch.compile(layer, backend="eager", fullgraph=True)(x)
    torch.compiler.reset()
    rocm_accel.enable(anywhere=True)
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), stock)
    assert routes.reasons("recurrence").startswith("qwen3_next: its delta rule runs transformers' slow")
    assert "pip install fla-core" in routes.reasons("recurrence")


def test_the_text_begins_with_it_and_does_not_take_it_for_an_op():
    reason, remedy = "qwen3_5: it is slow; install it", "install it"
    routes = [
        {"host": "transformers", "op": "recurrence", "backend": "host", "calls": 3, "reasons": [reason]},
        {"host": "transformers", "op": "norm", "backend": "torch", "calls": 1, "reasons": []},
    ]
    text = format_report({"routes": routes, "remedies": {reason: remedy}, "hosts": {}, "notes": []})
    assert text.startswith(
        "What makes your model slow\n   - qwen3_5: it is slow\n     -> install it\n\nRouted: norm.\n"
    )


@pytest.mark.once
def test_a_package_that_is_there_and_broken_is_not_recommended_again(tmp_path):
    (tmp_path / "fla.py").write_text("raise ImportError('it was built for another Triton')")
    text = run_python(f"import sys; sys.path.append({str(tmp_path)!r})\nif True:{_TRAINING_STEP}").stdout
    assert "although fla is" in text
    assert "pip install" not in text

"""What a model runs on the host is in the report, with the model and the cause."""

import pytest
import torch
import transformers

import rocm_accel
from tests.adapters.transformers.models import batch, build

REMEDY = 'model.set_attn_implementation("rocm_accel")'
#: Older releases give it to SDPA. In later ones it has been loaded with eager attention before ``enable()``.
GEMMA2_CAUSE = ["soft cap"] if transformers.Gemma2Model._supports_sdpa else ["eager", REMEDY]


@pytest.mark.parametrize(
    ("model_type", "options", "op", "words"),
    [
        ("gemma2", {"head_dim": 16}, "attention", ["Gemma2Attention", *GEMMA2_CAUSE]),
        ("llama", {"attn_implementation": "eager"}, "attention", ["LlamaAttention", "eager", REMEDY]),
        ("bloom", {}, "attention", ["BloomAttention", "registry"]),
        (
            "roformer",
            {"is_decoder": True},
            "rope",
            ["RoFormerSelfAttention.apply_rotary_position_embeddings"],
        ),
    ],
)
def test_a_row_names_the_model_and_the_cause(routes, model_type, options, op, words):
    model, inputs = build(model_type, **options).eval(), batch("plain")
    stock = model(**inputs).logits
    rocm_accel.enable(anywhere=True, rope="torch")
    torch.testing.assert_close(model(**inputs).logits, stock, atol=1e-4, rtol=1e-4)
    assert routes.calls(op) == {"host": 2}
    assert [word for word in words if word not in routes.reasons(op)] == []
    rocm_accel.disable()
    assert torch.equal(model(**inputs).logits, stock)
    assert routes.calls(op) == {"host": 2}

import pytest
import torch
import transformers

import rocm_accel
from tests.adapters.transformers.models import IS_V5, batch, build

CAUSE = "does not use the registry" if IS_V5 else "has no registry of expert functions"


class HandWrittenMoE(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class RemoteModel(transformers.PreTrainedModel):
    def __init__(self):
        super().__init__(transformers.PretrainedConfig())
        self.block = HandWrittenMoE()
        self.post_init()


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("jetmoe", "JetMoeMoE"), *([] if IS_V5 else [("mixtral", "MixtralSparseMoeBlock")])],
)
def test_a_model_outside_the_registry_is_named(device, routes, model_type, name):
    model = build(model_type, device, num_local_experts=2, kv_channels=16)
    stock = model(**batch("plain", device)).logits
    rocm_accel.enable(anywhere=True)
    torch.testing.assert_close(model(**batch("plain", device)).logits, stock, rtol=1e-4, atol=1e-4)
    assert routes.backends("experts") == {"host"}
    assert any(line.startswith(name) and CAUSE in line for line in routes.reasons("experts").splitlines())


def test_so_is_a_model_from_outside_transformers_which_still_compiles(routes, fresh_compiler):
    forward, x = HandWrittenMoE.forward, torch.ones(2)
    rocm_accel.enable(anywhere=True)
    block = RemoteModel().block
    assert torch.equal(RemoteModel().block(x), 2 * x)
    assert routes.calls("experts") == {"host": 1}
    assert routes.reasons("experts").startswith("HandWrittenMoE: ")
    assert torch.equal(torch.compile(block, backend="eager", fullgraph=True)(x), 2 * x)
    rocm_accel.disable()
    assert HandWrittenMoE.forward is forward

"""A torch that lacks one of its private names costs only the feature that needs it."""

import pytest

from tests.support import run_python

PROGRAM = """
    from rocm_accel.system import torch_internals
    for name in {names!r}:
        torch_internals.NAMES[name] = ("torch:_gone_" + name, torch_internals.NAMES[name][1])

    import rocm_accel, torch
    from tests.adapters.transformers.models import batch, build, logits_and_gradients
    from tests.support import Routes, assert_near

    model, inputs = build("llama", num_hidden_layers=1), batch("left")
    stock = logits_and_gradients(model, inputs)
    rocm_accel.enable(anywhere=True, rope="torch")
    routes = Routes()
    assert_near(logits_and_gradients(model, inputs), stock, 1e-4)
    print(routes.calls("rope"), routes.calls("attention"))
    routes.reset()
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_near([compiled(**inputs, use_cache=False).logits], stock[:1], 1e-4)
    print(routes.calls("attention"), "_gone_" in str(rocm_accel.report()))
    rocm_accel.attention(*torch.ones(3, 1, 2, 1, 8))
"""


@pytest.mark.parametrize(
    ("names", "eager", "compiled"),
    [
        (["has_data_mutation", "DispatchKey", "CheckpointFrame"], "torch", "host"),
        (
            ["make_wrapper_subclass", "tree_map_only", "tracing_context", "is_view", "base_of"],
            "host",
            "torch",
        ),
    ],
)
def test_the_rest_is_still_routed(names, eager, compiled):
    lines = run_python(PROGRAM.format(names=names)).stdout.splitlines()
    assert lines == [f"{{'torch': 1}} {{'{eager}': 1}}", f"{{'{compiled}': 1}} True"]

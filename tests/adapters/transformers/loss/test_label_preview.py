import pytest

from rocm_accel.ops.loss import runner
from tests.adapters.transformers.loss.support import (
    BACKEND,
    before_and_after,
    labelled,
    loss_and_gradients,
    tiny,
)
from tests.support import assert_near


@pytest.mark.parametrize(("is_padded", "expected_waits"), [(False, 0), (True, 1)])
def test_the_loss_waits_for_its_labels_only_to_skip_tokens(
    device, routes, monkeypatch, is_padded, expected_waits
):
    model, inputs, waits = tiny(device=device), labelled(device), []
    if not is_padded:
        inputs["labels"] = inputs["input_ids"]
    stock, _ = before_and_after(lambda: loss_and_gradients(model, inputs))
    read = runner.labelled_rows
    monkeypatch.setattr(runner, "labelled_rows", lambda call: waits.append(1) or read(call))
    assert_near(loss_and_gradients(model, inputs), stock, 1e-5)
    assert len(waits) == expected_waits
    assert routes.calls("loss") == {BACKEND: 2}

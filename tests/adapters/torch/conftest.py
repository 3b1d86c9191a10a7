import pytest


@pytest.fixture(autouse=True)
def least_elements(monkeypatch):
    """The tests' calls are tiny, and a GPU would leave them all to torch."""

    def set_to(elements):
        for name in ("_LEAST_ELEMENTS", "_LEAST_WITH_A_MASK"):
            monkeypatch.setattr(f"rocm_accel.adapters.torch.dense.{name}", elements)

    set_to(0)
    return set_to

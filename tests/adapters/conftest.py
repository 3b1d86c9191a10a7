import runpy

import pytest


@pytest.fixture
def start(monkeypatch):
    """What the start-up hook does in a process with these variables."""

    def start(**variables):
        for name, value in {"NVTE_USE_AITER_ROPE": "1", **variables}.items():
            monkeypatch.setenv(name, value)
        runpy.run_module("rocm_accel.startup")

    return start

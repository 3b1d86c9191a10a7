"""Set APEX_CHECKOUT to a checkout of Apex to run the same tests on its own RoPE module."""

import importlib
import os
import sys
from pathlib import Path

import pytest

from rocm_accel import control
from rocm_accel.adapters.apex import ApexAdapter
from tests.adapters.apex import double

CHECKOUT = os.environ.get("APEX_CHECKOUT")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder to import Apex from, as if for the first time in this process."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, double.EXTENSION, double.extension())
    adapter = ApexAdapter()
    monkeypatch.setitem(control.ADAPTERS, "apex", adapter)
    yield tmp_path
    adapter.remove("")
    double.forget()


@pytest.fixture(params=["checkout"] if CHECKOUT else ["one class", "subclasses"])
def installed(request, site):
    if CHECKOUT:
        text = Path(CHECKOUT, *double.MODULE.split(".")).with_suffix(".py").read_text()
    else:
        text = double.source(request.param == "subclasses")
    double.install(site, text)


@pytest.fixture
def apex(installed):
    return importlib.import_module(double.MODULE)


@pytest.fixture
def native_calls(site):
    return sys.modules[double.EXTENSION].calls

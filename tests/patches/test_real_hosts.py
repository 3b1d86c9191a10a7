"""Each series on its host's real code, in a process that cannot import ``rocm_accel``."""

import importlib.util
import os
from pathlib import Path

import pytest
import transformers
from packaging.version import Version

from tests.adapters.apex import double
from tests.doubles import aiter_machine
from tests.patches import trees

APEX_CHECKOUT = os.environ.get("APEX_CHECKOUT")
pytestmark = pytest.mark.skipif(not aiter_machine.REAL.is_dir(), reason="AITER_FOLDER does not name an AITER")


@pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs Transformer Engine")
def test_transformer_engine(tmp_path):
    root = trees.checkout_of_installed(tmp_path / "tree", "transformer_engine")
    # TE 2.3 loads its compiled extension by path, which would go around the stand-in.
    entry = root / "transformer_engine/pytorch/__init__.py"
    entry.write_text(entry.read_text().replace("\n_load_library()\n", "\n"))
    trees.check_patched(root, "transformer_engine", NVTE_USE_AITER_ROPE="1", NVTE_USE_TORCH_AOTRITON="1")


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.17"), reason="from transformers 5.17")
def test_transformers(tmp_path):
    root = trees.checkout_of_installed(tmp_path / "tree", "transformers")
    trees.check_patched(root, "transformers", TRANSFORMERS_USE_AITER_ROPE="1")


@pytest.mark.parametrize("layout", ["checkout"] if APEX_CHECKOUT else ["one class", "subclasses"])
def test_apex(layout, tmp_path):
    if APEX_CHECKOUT:
        text = Path(APEX_CHECKOUT, *trees.targets("apex")).read_text()
    else:
        text = double.source(layout == "subclasses") + "\n"
    trees.write(tmp_path / "tree/setup.py", "")
    double.install(tmp_path / "tree", text)
    trees.check_patched(tmp_path / "tree", "apex", aiter_is_read_only=layout == "one class")

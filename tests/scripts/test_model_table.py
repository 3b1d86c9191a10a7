import subprocess
import sys

import pytest

from tests.support import ROOT

transformers = pytest.importorskip("transformers")


def test_the_table_comes_from_what_ran():
    if transformers.Gemma2PreTrainedModel._supports_sdpa:
        pytest.skip("the table is for the newest transformers, and this one gives Gemma 2 to SDPA")
    # The script reads the report, which in this process holds other tests' calls.
    page = subprocess.check_output(
        [sys.executable, ROOT / "scripts/model_table.py", "gemma2", "bloom"], text=True
    )
    rows = [
        "| Gemma 2 | yes | yes | yes | yes | - | - | yes |",
        "| BLOOM | host | - | - | host | - | - | yes |",
    ]
    for text in (page, (ROOT / "docs/models.md").read_text()):
        assert set(rows) <= set(text.splitlines())
        assert "BloomAttention: it computes attention itself" in text

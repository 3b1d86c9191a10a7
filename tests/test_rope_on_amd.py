"""Our kernel compiles for AMD GPUs. That is all that can be shown without one."""

import re

import pytest

from tests.support import run_python

_WAVE_SIZES = {"gfx90a": 64, "gfx942": 64, "gfx950": 64, "gfx1100": 32, "gfx1201": 32}


@pytest.mark.parametrize("architecture", _WAVE_SIZES)
def test_wide_accesses_and_no_spills(architecture):
    code = f"""
        from tests.amd_compile import CALLS, compile_for
        for call in CALLS.values():
            print(compile_for(call, "hip", {architecture!r}, {_WAVE_SIZES[architecture]}).asm["amdgcn"])
    """
    assembly = run_python(code, TRITON_INTERPRET="0").stdout
    assert re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s+(\d+)", assembly) == ["0"] * 4
    assert re.search(r"global_store_(dwordx4|b128)", assembly)

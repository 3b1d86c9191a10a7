"""``scripts/test`` runs the script on every variant. Here: what it keeps, and that it can fail."""

import json

from tests.support import ROOT, run_python


def test_it_keeps_a_code_object_and_notices_narrow_accesses_and_spills(tmp_path):
    code = f"""
        import runpy, torch
        from pathlib import Path
        from types import SimpleNamespace
        script = SimpleNamespace(**runpy.run_path("{ROOT}/scripts/cross_compile.py"))
        print(script._check("packed-8x128-forward", "gfx1100", Path({str(tmp_path)!r})))
        call = script.CALLS["sbhd-8x128-forward"]
        unaligned = torch.empty(64, 2, 8, 130, dtype=torch.bfloat16, device="meta")[..., :128]
        assembly = script.compile_for(call._replace(tensors=(unaligned,)), "gfx942")[0].asm["amdgcn"]
        print(*script.faults_of(assembly.replace("vgpr_spill_count: 0", "vgpr_spill_count: 3")), sep="\\n")
    """
    passed, spill, *_, narrow = run_python(code).stdout.splitlines()
    assert (passed, spill) == ("[]", "vgpr_spill_count is 3")
    assert narrow.startswith("narrow data accesses: buffer_load_dword")
    assert (tmp_path / "gfx1100/packed-8x128-forward.hsaco").read_bytes().startswith(b"\x7fELF")
    kept = json.loads((tmp_path / "gfx1100/packed-8x128-forward.json").read_text())
    assert (kept["threads"], kept["constants"]["PACKED"]) == (32, True)
    assert kept["grid"][0] * kept["constants"]["BLOCK_TOKENS"] == 16384 * kept["constants"]["HEAD_BLOCKS"]
    assert kept["arguments"][0] == {
        "name": "x",
        "type": "*bf16",
        "shape": [16384, 8, 128],
        "strides": [1024, 128, 1],
    }

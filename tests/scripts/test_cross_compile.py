"""``scripts/test`` runs the script on every op. Here: what it keeps, and that it can fail."""

import json

from tests.support import ROOT, run_python


def test_it_keeps_each_kernel_of_a_case_and_notices_each_fault(tmp_path):
    code = f"""
        import runpy
        from pathlib import Path
        from types import SimpleNamespace
        from rocm_accel.ops.norm.cases import CASES, SMALL_TRAFFIC
        script = SimpleNamespace(**runpy.run_path("{ROOT}/scripts/cross_compile.py"))
        print(script.check("norm", "Llama", "gfx1100", Path({str(tmp_path)!r})))
        target = script.TARGETS["gfx942"]
        launch = script.launches_of("norm", CASES["odd width"], target)[0]
        assembly = script.compile_for(launch, target).asm["amdgcn"]
        print(*script.spills(assembly.replace("vgpr_spill_count: 0", "vgpr_spill_count: 3")))
        print(*script.access_faults(assembly, launch.kernel, SMALL_TRAFFIC))
        print(*script.launch_faults(launch._replace(warps=32), 70000, target), sep="; ")
        print(*script.access_faults(assembly.replace("_load_", "_fetch_"), launch.kernel, SMALL_TRAFFIC))
        print(*script.access_faults("", launch.kernel, SMALL_TRAFFIC))
    """
    passed, spill, narrow, launch, no_load, nothing = run_python(
        code, TRITON_INTERPRET="0"
    ).stdout.splitlines()
    assert no_load.startswith("0 loads of its data were found")
    assert nothing == "0 loads of its data were found, and 0 stores"
    assert (passed, spill) == ("(3, [])", "vgpr_spill_count is 3")
    assert narrow.startswith("narrow data accesses: ")
    assert launch == "2048 threads in a block; 70000 bytes of shared memory"
    kernels = ["norm-Llama-0-norm_forward", "norm-Llama-1-norm_backward", "norm-Llama-2-sum_rows"]
    assert sorted(path.stem for path in tmp_path.glob("gfx1100/*.hsaco")) == kernels
    assert (tmp_path / f"gfx1100/{kernels[0]}.hsaco").read_bytes().startswith(b"\x7fELF")
    kept = json.loads((tmp_path / f"gfx1100/{kernels[0]}.json").read_text())
    assert kept["grid"][0] * kept["constants"]["BLOCK_ROWS"] == 2 * 8192
    assert kept["arguments"][0] == {
        "name": "x",
        "type": "*bf16",
        "shape": [2, 8192, 4096],
        "strides": [8192 * 4096, 4096, 1],
    }


def test_it_notices_a_product_that_transposes_two_bytes_at_a_time():
    code = f"""
        import runpy
        from types import SimpleNamespace
        from rocm_accel.libraries.tile import Tile
        script = SimpleNamespace(**runpy.run_path("{ROOT}/scripts/cross_compile.py"))
        # With this tile, no thread loads enough rows to transpose them in its registers.
        for tiles in ((), (("weight gradient", Tile(16, 16, 16, 4, 2)),)):
            print(*script.check("experts", "gpt-oss", "gfx942", None, tiles)[1], sep="; ")
        print(*script.shared_memory_faults(""))
    """
    default, tiny, nothing = run_python(code, TRITON_INTERPRET="0").stdout.splitlines()
    assert default == ""
    assert "narrow accesses to shared memory: ds_" in tiny
    assert nothing.startswith("its product has no matrix instruction")

import pytest

from rocm_accel.libraries import triton_runtime
from tests.support import run_python


def test_launches_reach_hip_through_tritons_amd_driver(tmp_path):
    if not (3, 7) <= triton_runtime.release() <= (3, 9):
        pytest.skip("the stand-in has the HIP functions that Triton 3.7 to 3.9 call")
    run_python(
        f"import sys; sys.argv[1:] = [{str(tmp_path)!r}]; import tests.libraries.amd_launches",
        TRITON_INTERPRET="0",
        TRITON_CACHE_DIR=str(tmp_path / "cache"),
    )

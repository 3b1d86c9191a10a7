"""A strict double of AITER's HIP side. Tests copy it to a folder and add its ``_version.py``."""

import os
import subprocess
import time

_ON_IMPORT = os.environ.get("AITER_DOUBLE_IMPORT")
if _ON_IMPORT == "raises":
    raise RuntimeError("Get GPU arch from rocminfo failed")
if _ON_IMPORT == "runs out of memory":
    raise RuntimeError("HIP error: out of memory")
if _ON_IMPORT == "asks for the GPU":
    from triton.runtime import driver

    assert driver.active.get_current_target().arch in subprocess.check_output("rocminfo", text=True)
if _ON_IMPORT == "hangs":
    time.sleep(120)
if _ON_IMPORT == "aborts":
    os.abort()
if _ON_IMPORT != "swallows":
    from .jit import core

    core.load("module_aiter_core")
    from .ops.rope import rope_fwd_impl as rope_fwd  # noqa: F401

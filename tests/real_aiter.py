"""AITER's real Triton kernels on a machine without ROCm, with no edit to its files.

``AITER_FOLDER`` names the folder that holds the ``aiter`` package: the installed wheel, or a checkout.
"""

import functools
import os
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

FOLDER = Path(os.environ.get("AITER_FOLDER", "unset"), "aiter")
_AMD_LAUNCH_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim")


def _module(name, folder=None, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes, **({} if folder is None else {"__path__": [str(folder)]}))
    return module


def stand_ins(architecture="gfx942"):
    """Modules for ``sys.modules`` in place of those that need a ROCm driver."""
    adapt_triton()
    arch_info = {
        "get_arch": lambda: architecture,
        "get_device": lambda: {"gfx942": "MI300X", "gfx950": "MI350X"}[architecture],
        **dict.fromkeys(("is_fp8_avail", "is_fp4_avail", "is_gluon_avail"), lambda: False),
        "get_fp8_dtypes": lambda: (torch.float8_e5m2fnuz, torch.float8_e4m3fnuz),
        "get_fp8_e4m3_dtype": lambda: torch.float8_e4m3fnuz,
        "get_num_xcds": lambda: 8,
    }
    modules = [
        _module(name, FOLDER.joinpath(*name.split(".")[1:]))
        for name in ("aiter", "aiter.ops", "aiter.ops.triton")
    ]
    modules += [_module(f"aiter.ops.triton.utils.{path}arch_info", **arch_info) for path in ("", "_triton.")]
    modules.append(_module("aiter.ops.triton._triton_kernels.flash_attn_triton_amd", flash_attn_2=None))
    return {module.__name__: module for module in modules}


@functools.cache
def adapt_triton():
    from triton.runtime import JITFunction, interpreter

    if not torch.version.hip:
        run = JITFunction.run
        JITFunction.run = lambda self, *args, **options: run(
            self, *args, **{name: value for name, value in options.items() if name not in _AMD_LAUNCH_OPTIONS}
        )
    reduce = interpreter.ReduceOps.apply_impl

    def quick_reduce(self, tensors):
        # The interpreter loops over an xor reduction in Python, which makes each tl.flip take seconds.
        if "xor" not in self.combine_fn.fn.__name__:
            return reduce(self, tensors)
        folded = np.bitwise_xor.reduce(tensors[0].handle.data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(folded, tensors[0].dtype)

    interpreter.ReduceOps.apply_impl = quick_reduce
    wrap = interpreter.InterpretedFunction.__init__

    def scalars(*bounds):
        return (interpreter._implicit_cvt(number) for number in range(*bounds))

    def wrap_with_scalar_loops(self, function, **options):
        # gmm's kernels call .to() on a loop variable, which the interpreter leaves a Python int.
        if function.__module__.endswith("._triton_kernels.gmm"):
            function.__globals__["range"] = scalars
        wrap(self, function, **options)

    interpreter.InterpretedFunction.__init__ = wrap_with_scalar_loops


if __name__ == "__main__":
    # python -m tests.real_aiter bench aiter
    from rocm_accel.cli.main import main

    sys.modules.update(stand_ins())
    sys.exit(main())

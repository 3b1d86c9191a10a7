"""Triton's real AMD compiler, driver and C launcher, over a HIP library that only records launches."""

import ctypes
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

STREAM = 0x5EED


class Launch(NamedTuple):
    function: int
    grid: tuple
    block: tuple
    shared_memory: int
    stream: int
    #: As unsigned integers, each of the size that the code object declares, which is how HIP reads them.
    arguments: tuple


def install(folder):
    """For a process of its own, without TRITON_INTERPRET. Gives the list that launches are added to."""
    import triton
    from triton.backends.amd import driver

    library = Path(folder, "libamdhip64.so")
    headers = Path(driver.__file__).with_name("include")
    source = Path(__file__).with_name("runtime.c")
    options = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-w", f"-I{headers}"]
    subprocess.run(["cc", *options, source, "-ldl", "-o", library], check=True)
    os.environ["TRITON_LIBHIP_PATH"] = str(library)
    torch.cuda.current_device = lambda: 0
    torch._C._cuda_getCurrentRawStream = lambda device: STREAM
    # The index of a CPU tensor's device.
    torch._C._cuda_getDevice = lambda: -1
    triton.runtime.driver.set_active(driver.HIPDriver())

    launches, argument_sizes, initialise = [], {}, triton.compiler.CompiledKernel._init_handles

    def load(kernel):
        initialise(kernel)
        declared = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(\w+)", kernel.asm["amdgcn"])
        argument_sizes[kernel.function] = [int(size) for size, kind in declared if "hidden" not in kind]

    pointer = ctypes.c_void_p

    @ctypes.CFUNCTYPE(None, pointer, ctypes.POINTER(ctypes.c_uint), pointer, ctypes.POINTER(pointer))
    def record(function, sizes, stream, arguments):
        values = [ctypes.string_at(arguments[n], size) for n, size in enumerate(argument_sizes[function])]
        numbers = tuple(int.from_bytes(value, "little") for value in values)
        launches.append(Launch(function, tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6], stream, numbers))

    triton.compiler.CompiledKernel._init_handles = load
    # The library holds only the address of the callback.
    install.callback = record
    pointer.in_dll(ctypes.CDLL(library), "on_launch").value = ctypes.cast(record, pointer).value
    return launches

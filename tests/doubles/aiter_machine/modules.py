"""What is in a stub module: AITER's enums, its tensor handle, and a function for each kernel."""

import ctypes
import functools
import importlib
import inspect
import os
import sys
from fnmatch import fnmatch
from types import SimpleNamespace

import torch

from tests.doubles import current_gpu
from tests.doubles.aiter_machine import MARK
from tests.doubles.kernel_math import Fault, require

_STUBS = ("tests.doubles.aiter_machine.attention", "tests.doubles.aiter_machine.rope")
#: The name and arguments of every kernel call in this process.
calls = []


class Launch:
    """One call of a compiled function, as its stub sees it. The arguments are its attributes."""

    def __init__(self, name, arguments, machine, flags):
        vars(self).update(arguments)
        self.name, self.arguments, self.flags = name, arguments, flags
        self.release, self.architecture = machine.release, machine.settings["architecture"]
        self._machine, self._is_wrong = machine, False

    def start(self, variant=""):
        """A stub calls this once its checks have passed, with the kernel that the C++ would pick."""
        line = f"{self.name} {variant}".strip()
        with (self._machine.folder / "launches.log").open("a") as log:
            print(line, file=log)
        faults = {
            fault for pattern, fault in self._machine.settings["faults"].items() if fnmatch(line, pattern)
        }
        if "aborts" in faults:
            raise Fault(f"Memory access fault by GPU in {line}")
        check("raises" not in faults, f"invalid argument for {self.name}")
        self._is_wrong = "is wrong" in faults

    def stored(self, result, dtype, truncates=False):
        """An fp32 result as the kernel writes it."""
        result = result * 1.5 if self._is_wrong else result
        if truncates and dtype == torch.bfloat16:
            result = (result.contiguous().view(torch.int32) & -(1 << 16)).view(torch.float32)
        return result.to(dtype)


def check(condition, message):
    """``TORCH_CHECK``. For what aborts or corrupts memory there is ``kernel_math.require``."""
    if not condition:
        raise RuntimeError(message)


class _Handle:
    """``aiter_tensor_t``, in which releases from 0.1.20 pass tensors (aiter/utility/dtypes.py:87)."""

    def __init__(self, pointer, count, ndim, shape, strides, dtype, device):
        self.fields = pointer, shape, strides, dtype

    def tensor(self):
        pointer, shape, strides, number = self.fields
        dtype = next(
            d for d, n in sys.modules["aiter.utility.dtypes"]._torch_to_aiter_dtype.items() if n == number
        )
        return _tensor_at(pointer, shape, strides, dtype)


def _tensor_at(pointer, shape, strides, dtype):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(pointer)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class _Enum(type):
    """Has whatever members AITER's Python asks for."""

    def __getattr__(cls, member):
        if member.startswith("_"):
            raise AttributeError(member)
        setattr(cls, member, value := cls(len(vars(cls))))
        return value


@functools.cache
def _enum(name):
    return _Enum(name, (int,), {"__doc__": "Members:", "value": property(int)})


def _call(name, arguments, machine, flags, is_child):
    calls.append((name, arguments))
    tables = [importlib.import_module(stubs).KERNELS for stubs in (*machine.settings["stubs"], *_STUBS)]
    try:
        stub = next((table[name] for table in tables if name in table), None)
        require(stub, f"{name} has no stub")
        # Main's jit/core.py:1955 and ops/rmsnorm.py:110 pass the current GPU's stream, whatever the tensors.
        require(current_gpu.is_chosen(), f"{name} was launched on a GPU that may not be its tensors'")
        return stub(Launch(name, arguments, machine, flags))
    except Fault as fault:
        if not is_child:
            raise
        print(fault, file=sys.stderr, flush=True)
        os.abort()


def library(machine, flags, is_child):
    """A module that is opened with ctypes. It reports no errors, so it lacks the symbols that would."""

    def rms_norm_opus(*values):
        # Main's kernels/rmsnorm/rmsnorm_opus_norm_entry.cu:25-35. Streams follow these.
        out, x, weight, epsilon, rows, width, stride, code, is_like_llama, adds_one = values[:10]
        dtype = (torch.float16, torch.bfloat16, torch.float32)[code]
        arguments = {
            "out": _tensor_at(out, (rows, width), (width, 1), dtype),
            "input": _tensor_at(x, (rows, width), (stride, 1), dtype),
            "weight": _tensor_at(weight, (width,), (1,), dtype) + adds_one,
            "epsilon": epsilon,
            "use_model_sensitive_rmsnorm": is_like_llama,
        }
        _call("rms_norm_opus", arguments, machine, flags, is_child)

    return SimpleNamespace(rms_norm_opus=rms_norm_opus)


def fill(module, machine, flags, is_child):
    def kernel(name, *args, **keywords):
        # The caller is the wrapper in aiter/jit/core.py, whose `func` declares the parameters.
        bound = inspect.signature(sys._getframe(1).f_locals["func"]).bind(*args, **keywords)
        bound.apply_defaults()
        arguments = {key: x.tensor() if isinstance(x, _Handle) else x for key, x in bound.arguments.items()}
        return _call(name, arguments, machine, flags, is_child)

    def attribute(name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].isupper():
            return _enum(name)
        function = functools.partial(kernel, name)
        # Otherwise AITER parses this as the signature that pybind writes.
        function.__doc__ = "Members:"
        return function

    vars(module).update(
        __file__=MARK,
        __getattr__=attribute,
        aiter_tensor_t=_Handle,
        kDefaultMxScaleRoundMode=1,
        _set_current_hip_stream=lambda stream: None,
    )

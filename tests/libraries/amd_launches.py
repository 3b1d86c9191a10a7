"""Run by test_amd_driver.py, in a process where Triton compiles for gfx942."""

import struct
import sys
import warnings

import torch
import triton
import triton.language as tl

from rocm_accel.libraries import triton_runtime
from rocm_accel.ops.rope.backends.triton_kernel import rope_kernel
from rocm_accel.ops.rope.backends.triton_launch import describe_launch, pointers_of
from rocm_accel.ops.rope.call import RopeCall, RopeForm
from tests.doubles import hip

warnings.simplefilter("error", UserWarning)
launches = hip.install(sys.argv[1])


@triton.jit
def scaled_sum(x, absent, out, scale, stride, far, one, BLOCK: tl.constexpr):
    row = x + tl.program_id(0) * stride + far + tl.arange(0, BLOCK) * one
    tl.store(out + tl.program_id(0), tl.sum(tl.load(row)) * scale)


def launch_both_ways(kernel, programs, warps, example, pointers, arguments):
    """Our shortcut must hand HIP just what Triton's own way in does."""
    by_name = dict(zip(kernel.arg_names[len(example) :], arguments, strict=True))
    triton_runtime.bind(kernel, programs, warps, example, by_name)(pointers)
    kernel[(programs,)](*pointers, *arguments, num_warps=warps, enable_fp_fusion=True)
    ours, tritons = launches
    launches.clear()
    assert ours == tritons
    assert (ours.grid, ours.block, ours.stream) == ((programs, 1, 1), (64 * warps, 1, 1), hip.STREAM)
    return ours


def check_every_type_of_argument():
    example, x, out = (torch.zeros(4096), None, torch.zeros(3)), torch.zeros(4097), torch.zeros(3)
    arguments = [0.5, 1024, 2**33, 1, 1024]
    aligned = launch_both_ways(scaled_sum, 3, 4, example, (x, None, out), arguments)
    (half,) = struct.unpack("I", struct.pack("f", 0.5))
    # None, 1 and constants are compiled in. Triton adds pointers to scratch memory, which are null here.
    assert aligned.arguments == (x.data_ptr(), out.data_ptr(), half, 1024, 2**33, 0, 0)
    # One float from each of the four waves.
    assert aligned.shared_memory == 16
    unaligned = launch_both_ways(scaled_sum, 3, 4, example, (x[1:], None, out), arguments)
    assert unaligned.function != aligned.function
    assert unaligned.arguments[0] == x.data_ptr() + 4


def check_rope():
    tensors = tuple(torch.zeros(2, 300, heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
    call = RopeCall.of(tensors, *torch.zeros(2, 300, 64), RopeForm("bshd", 128), torch.bfloat16)
    results = tuple(map(torch.empty_like, tensors))
    plan, pointers = describe_launch(call, results, 64, amd=True), pointers_of(call, results)
    arguments = [plan.arguments[name] for name in rope_kernel.arg_names[len(pointers) :]]
    launch = launch_both_ways(rope_kernel, plan.programs, plan.warps, pointers, pointers, arguments)
    addresses = tuple(x.data_ptr() for x in pointers if x is not None)
    assert launch.arguments[:9] == (*addresses, 600, 2, 300)


check_every_type_of_argument()
check_rope()

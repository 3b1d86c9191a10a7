"""Compiles the RoPE kernel for a GPU that is not present. Triton's interpreter must be off."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rocm_accel._rope_call import RopeCall, RopeForm
from rocm_accel.backends._triton_rope_kernel import rope_kernel
from rocm_accel.backends._triton_rope_launch import describe_launch

_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}


def _meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


CALLS = {
    "transformers": RopeCall(
        tuple(_meta(2, 512, heads, 128).transpose(1, 2) for heads in (32, 8)),
        _meta(2, 512, 128),
        _meta(2, 512, 128),
        RopeForm("bhsd", 128),
        torch.bfloat16,
    ),
    "packed-backward": RopeCall(
        (_meta(512, 8, 128),),
        _meta(512, 64, dtype=torch.float32),
        None,
        RopeForm("thd", 64, True, True, cp_size=2).transpose(),
        torch.bfloat16,
        cu_seqlens=_meta(9, dtype=torch.int32),
        offsets=_meta(8, dtype=torch.int32),
    ),
}


def compile_for(call, backend, architecture, wave_size):
    results = tuple(map(call.new_result, call.tensors))
    launch = describe_launch(call, results, wave_size)
    tensors = (call.tensors[0], results[0], call.tensors[-1], results[-1], call.cos, call.sin)
    pointers = dict(zip(rope_kernel.arg_names, (*tensors, call.cu_seqlens, call.offsets), strict=False))
    signature, constants, attributes = {}, {}, {}
    for index, name in enumerate(rope_kernel.arg_names):
        value = {**pointers, **launch.arguments}[name]
        if isinstance(value, torch.Tensor):
            signature[name], attributes[index,] = _TYPES[value.dtype], [["tt.divisibility", 16]]
        elif value is None or name.isupper() or (name.endswith("_d") and value == 1):
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = "i32"
    source = ASTSource(rope_kernel, signature, constants, attributes)
    target = GPUTarget(backend, architecture, wave_size)
    return triton.compile(source, target=target, options={"num_warps": launch.warps})

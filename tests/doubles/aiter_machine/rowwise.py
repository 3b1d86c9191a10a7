"""Stubs of AITER's HIP RMSNorm and gated activations.

Citations are of ``csrc/`` in amd-aiter 0.1.7.post2.dev18. Those marked "main" are of commit e4048607.
"""

import torch
from torch.nn import functional

from tests.doubles.aiter_machine import ROUNDS
from tests.doubles.aiter_machine.modules import check
from tests.doubles.kernel_math import require

_HALVES = (torch.float16, torch.bfloat16)
_ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def _truncates(call):
    # main include/opus/opus.hpp:39 and 1216: only gfx950 and gfx12 have an instruction that rounds.
    return ROUNDS not in call.flags and not call.architecture.startswith(("gfx950", "gfx12"))


def _norm(call):
    x = call.input
    # py_itfs_ck/rmsnorm_ck_kernels.cu:18
    check(x.dtype in _HALVES, "ck rmsnorm2d only support fp16 and bf16 data type")
    # Lines 32-33 and 44 there, and main kernels/rmsnorm_quant_kernels.cu:345, read it as the input's dtype.
    require(call.weight.dtype == x.dtype, "misread the weight")
    # Lines 22-24 read only the first stride.
    width = x.shape[-1]
    rows = x.as_strided((x.numel() // width, width), (x.stride(0), 1)).float()
    # main kernels/rmsnorm_quant_kernels.cu:62 and 71 round a row up to 4 bytes.
    require(width % 2 == 0 or call.release < (0, 1, 11), "wrote into the next row")
    is_like_llama = call.arguments.get("use_model_sensitive_rmsnorm", 0)
    call.start(f"like_llama={is_like_llama}")
    normed = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + call.epsilon)
    # py_itfs_ck/rmsnorm_ck_kernels.cu:15: T5's order, which is Llama's.
    normed = normed.to(x.dtype) if is_like_llama else normed
    out = call.stored(normed * call.weight.as_strided((width,), (1,)).float(), x.dtype, _truncates(call))
    if "out" not in call.arguments:
        return out
    call.out.copy_(out)
    return None


def _activation(call):
    x, width = call.input, call.input.shape[-1] // 2
    # kernels/activation_kernels.cu:169
    check(x.dtype in _HALVES, "act_and_mul_kernel is not implemented for this dtype")
    # Lines 161-162 choose the vector, and lines 46-49 write all of it.
    vector = min(1 << max(width // 64 - 1, 0).bit_length(), 8)
    require(width % vector == 0, "wrote into the next row")
    call.start()
    # Lines 32-33 and 49 take both tensors to be dense.
    count = x.numel() // (2 * width)
    gate, up = x.as_strided((count, 2 * width), (2 * width, 1)).float().chunk(2, -1)
    result = _ACTIVATIONS[call.name.removesuffix("_and_mul")](gate) * up
    call.out.as_strided((count, width), (width, 1)).copy_(call.stored(result, x.dtype, _truncates(call)))


KERNELS = {
    **dict.fromkeys(("rmsnorm2d_fwd", "rmsnorm", "rms_norm_opus"), _norm),
    **{f"{name}_and_mul": _activation for name in _ACTIVATIONS},
}

"""Stubs of AITER's HIP RoPE.

Citations are of ``csrc/kernels/rope/`` in amd-aiter 0.1.7.post2.dev18. Those marked "main" are of commit
e4048607, whose kernels arrived in 0.1.12.
"""

from itertools import pairwise

import torch

from tests import formulas
from tests.doubles.aiter_machine.modules import check
from tests.doubles.kernel_math import require

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
#: An MI300X's 304 compute units, times 8 waves, times one half: main rope_common.h:4469-4470 and 4487.
_WAVES_TO_FILL = 1216


def _rows(table, count):
    """Read densely from the first element, whatever the strides and length: rope_common.h:2244."""
    require(table.ndim == 4 and table.numel() >= count * table.shape[3], "read past the table")
    return table.as_strided((count, table.shape[3]), (table.shape[3], 1)).float()


def _tables(call, count, cos="cos", sin="sin"):
    if "freqs" in call.arguments:
        return _rows(call.freqs, count).cos(), _rows(call.freqs, count).sin()
    # general_bwd_kernels.cu:149-150 reads both as the dtype of cos.
    require(call.arguments[cos].dtype == call.arguments[sin].dtype, "misread the table of sines")
    return _rows(call.arguments[cos], count), _rows(call.arguments[sin], count)


def _width(call, table):
    # main rope_common.h:4472
    return table.shape[-1] * (2 if call.reuse_freqs_front_part else 1)


def _rotated(call, x, cos, sin):
    width = _width(call, cos)
    require(width <= x.shape[-1], "wrote past the head")
    start = (x.shape[-1] - width) * call.nope_first
    part, interleaved = x[..., start : start + width].float(), call.rotate_style == 1
    if "_bwd" in call.name and not call.reuse_freqs_front_part:
        # In the transpose of a rotation, each channel takes its partner's sine.
        sin = sin.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if interleaved else sin.roll(width // 2, -1)
    result = x.to(torch.float32, copy=True)
    result[..., start : start + width] = formulas.rotate(
        part, cos, -sin if "_bwd" in call.name else sin, interleaved
    )
    # A C++ cast, which rounds whatever the build's flags: main rope_common.h:285.
    return call.stored(result, x.dtype)


def _check(call, tensors):
    is_flat = call.release >= (0, 1, 12)
    for x in tensors:
        # rope_common.h:2242-2243 counts elements in an int32, and main rope_common.h:347-348 bytes.
        extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        require(extent * (x.element_size() if is_flat else 1) < 2**31, "an offset overflowed")
        # rope_common.h:2676 launches an empty grid as it is.
        require(x.numel(), "an invalid launch")
        # general_bwd_kernels.cu:37-46 raises. Main's AITER_CHECK aborts: include/aiter_hip_common.h:67.
        fail_unless = require if call.release >= (0, 1, 20) else check
        fail_unless(x.dtype == tensors[0].dtype and x.dtype in _FLOATS, "does't support this dtype")
        # main general_2c_cached_fwd_kernels.cu:41
        fail_unless(x.stride(-1) == 1 or not is_flat, f"{call.name} requires all stride_d to be 1")
    # rope_common.h:2676 puts the batch on a grid axis of 16 bits.
    require(is_flat or tensors[0].ndim == 3 or tensors[0].shape[1] <= 65535, "an invalid launch")


def _pairs_per_thread(call, x):
    """main rope_common.h:4472-4495"""
    if call.release < (0, 1, 12):
        return 1
    table = next(call.arguments[name] for name in ("freqs", "cos", "cos_h") if name in call.arguments)
    pairs = _width(call, table) // 2
    tokens = len(call.freqs) * (len(call.cu_seqlens) - 1) if "thd" in call.name else x.shape[0] * x.shape[1]
    wide = (4, 2) if call.rotate_style == 1 else (2,)
    return next((n for n in wide if pairs % n == 0 and tokens * (pairs // n) // 64 >= _WAVES_TO_FILL), 1)


def _packed(call, out, x):
    # general_bwd_kernels.cu:253
    check(call.cu_seqlens.dtype == torch.int32, "expected scalar type Int")
    for start, stop in pairwise(_rows(call.cu_seqlens[None, None, None], 1)[0].long().tolist()):
        # rope_common.h:2238-2240 and 3522: other tokens stay unwritten.
        stop = min(stop, start + len(call.freqs))
        out[start:stop] = _rotated(call, x[start:stop], *(t[:, None] for t in _tables(call, stop - start)))


def _image(call, out, x):
    height, width, half = call.img_height, call.img_width, x.shape[-1] // 2
    # general_bwd_kernels.cu:290
    require(x.shape[1] == height * width, "input tensor shape doesn't match image size")
    by_row = [t.repeat_interleave(width, 0)[:, None] for t in _tables(call, height, "cos_h", "sin_h")]
    by_column = [t.repeat(height, 1)[:, None] for t in _tables(call, width, "cos_w", "sin_w")]
    out[..., :half] = _rotated(call, x[..., :half], *by_row)
    out[..., half:] = _rotated(call, x[..., half:], *by_column)


def _rope(call):
    count = 2 if "2c" in call.name else 1
    tensors = list(call.arguments.values())[: 2 * count]
    _check(call, tensors)
    call.start(f"pairs={_pairs_per_thread(call, tensors[0])}")
    for out, x in zip(tensors[:count], tensors[count:], strict=True):
        out.fill_(torch.nan)
        if "thd" in call.name:
            _packed(call, out, x)
        elif "2d" in call.name:
            _image(call, out, x)
        else:
            out.copy_(_rotated(call, x, *(t[:, None, None] for t in _tables(call, len(x)))))


KERNELS = {
    f"rope{form}_{direction}_impl": _rope
    for form in ("", "_2c", "_cached", "_cached_2c", "_thd", "_2d")
    for direction in ("fwd", "bwd")
}

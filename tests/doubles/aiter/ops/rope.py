from itertools import pairwise, product

import torch

from tests import formulas
from tests.doubles.kernel_math import require

from ..jit.core import RELEASE, entry_point, load

_FLAGS = ["rotate_style", "reuse_freqs_front_part", "nope_first"]
_TABLES = {
    "": ["freqs"],
    "_2c": ["freqs"],
    "_cached": ["cos", "sin"],
    "_cached_2c": ["cos", "sin"],
    "_thd": ["cu_seqlens", "freqs"],
    "_2d": ["cos_h", "sin_h", "cos_w", "sin_w", "img_height", "img_width"],
}


def _rows(table, count):
    """The table as the kernel reads it: densely from its first element, whatever its strides."""
    require(table.ndim == 4 and table.numel() >= count * table.shape[3], "read past the table")
    return table.as_strided((count, table.shape[3]), (table.shape[3], 1)).float()


def _rotated(x, cos, sin, arguments, backward):
    width = cos.shape[-1] * (2 if arguments["reuse_freqs_front_part"] else 1)
    require(width <= x.shape[-1], "wrote past the head")
    shift = (x.shape[-1] - width) * arguments["nope_first"]

    def linear(x):
        return formulas.rotate(x.roll(-shift, -1), cos, sin, arguments["rotate_style"] == 1, width).roll(
            shift, -1
        )

    return torch.func.vjp(linear, x.float())[1](x.float())[0] if backward else linear(x.float())


def _run(name, arguments):
    backward = "_bwd" in name
    load(f"module_rope_{name[5:-5] if RELEASE >= (0, 1, 12) else 'general_' + name[-8:-5]}")
    tensors = list(arguments.values())[: 4 if "2c" in name else 2]
    for x in tensors:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        require(extent * (x.element_size() if RELEASE >= (0, 1, 12) else 1) < 2**31, "an offset overflowed")
        require(x.numel() and x.dtype == tensors[0].dtype != torch.float64, "no tokens, or a wrong dtype")
        require(x.stride(-1) == 1 or RELEASE < (0, 1, 20), "a failed check aborts the process")
        if x.stride(-1) != 1 and RELEASE >= (0, 1, 12):
            raise RuntimeError(f"{name} requires all stride_d to be 1")

    def tables(count, cos="cos", sin="sin"):
        if "freqs" in arguments:
            return (f(_rows(arguments["freqs"], count)) for f in (torch.cos, torch.sin))
        return _rows(arguments[cos], count), _rows(arguments[sin], count)

    for out, x in zip(tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :], strict=True):
        out.fill_(torch.nan)
        if "thd" in name:
            require(arguments["cu_seqlens"].dtype == torch.int32, "bounds are read as int32")
            for start, stop in pairwise(arguments["cu_seqlens"].tolist()):
                count = min(stop - start, len(arguments["freqs"]))
                cos, sin = (t[:, None] for t in tables(count))
                out[start : start + count] = _rotated(x[start : start + count], cos, sin, arguments, backward)
        elif "2d" in name:
            height, width, half = arguments["img_height"], arguments["img_width"], x.shape[-1] // 2
            require(x.shape[1] == height * width, "a failed check aborts the process")
            by_row = [t.repeat_interleave(width, 0)[:, None] for t in tables(height, "cos_h", "sin_h")]
            by_column = [t.repeat(height, 1)[:, None] for t in tables(width, "cos_w", "sin_w")]
            out[..., :half] = _rotated(x[..., :half], *by_row, arguments, backward)
            out[..., half:] = _rotated(x[..., half:], *by_column, arguments, backward)
        else:
            require(x.shape[1] <= 65535 or RELEASE >= (0, 1, 12), "the launch grid is too large")
            out.copy_(_rotated(x, *(t[:, None, None] for t in tables(len(x))), arguments, backward))


for _form, _direction in product(_TABLES, ("fwd", "bwd")):
    _name = f"rope{_form}_{_direction}_impl"
    _tensors = ["output_x", "output_y", "input_x", "input_y"] if "2c" in _form else ["output", "input"]
    globals()[_name] = entry_point(
        _name, _tensors + _TABLES[_form] + _FLAGS, {}, _run, hidden=RELEASE >= (0, 1, 6)
    )

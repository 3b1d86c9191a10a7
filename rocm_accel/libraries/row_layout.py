"""From tensors' shapes and strides to the arguments of a kernel that uses ``triton_rows``."""

from __future__ import annotations

import math
from itertools import pairwise

from torch import Tensor

from rocm_accel.reporting.reasons import Reason, unsupported

#: Rows are counted in 32 bits. Addresses are not.
_MAX_ROWS = 2**30
#: HIP counts a launch's threads in 32 bits, and a thread takes at least 4 elements, with a tile's padding.
_MAX_ELEMENTS = 2**34
#: Eight 16-bit elements fill the widest memory access.
VECTOR = 8


def why_too_large(tensor: Tensor) -> Reason | None:
    if tensor.numel() >= _MAX_ELEMENTS or tensor.numel() // tensor.shape[-1] >= _MAX_ROWS:
        return unsupported("the tensor has 2^30 rows or 2^34 elements, or more")
    return None


def describe_rows(**tensors: Tensor) -> dict[str, int]:
    """The tensors agree in all axes but the last. Rows are numbered in the first one's order in memory."""
    first = next(iter(tensors.values()))
    shape = first.shape
    axes = sorted(
        (axis for axis in range(first.ndim - 1) if shape[axis] != 1), key=first.stride, reverse=True
    )
    is_flat = all(
        tensor.stride(outer) == tensor.stride(inner) * shape[inner]
        for tensor in tensors.values()
        for outer, inner in pairwise(axes)
    )
    axes = axes[-1:] if is_flat else axes
    middle, inner = [1, 1, *(shape[axis] for axis in axes)][-2:]
    strides = {
        f"{name}_{label}": stride
        for name, tensor in tensors.items()
        for label, stride in zip(
            ("outer", "middle", "inner"), [0, 0, 0, *map(tensor.stride, axes)][-3:], strict=True
        )
    }
    # Strides are passed divided by their common alignment, which lets the compiler widen accesses.
    align = math.gcd(VECTOR, shape[-1], *strides.values())
    return {
        **{"rows": math.prod(shape[:-1]), "middle": middle, "inner": inner, "FLAT": is_flat, "ALIGN": align},
        **{name: stride // align for name, stride in strides.items()},
        **{f"{name}_column": tensor.stride(-1) for name, tensor in tensors.items()},
    }


def block_count(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
